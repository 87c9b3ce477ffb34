"""Blocking HTTP over urllib3, for `Client` and the command line."""

import os
from urllib.parse import unquote, urlsplit

import urllib3

from banditd.client.endpoint import (
    MAX_CONNECTIONS,
    Endpoint,
    Request,
    Response,
    build_download_error,
    is_export,
)


class SyncTransport:
    """A connection pool for one endpoint. It is thread-safe and fork-safe, and never retries or redirects.

    If `proxy_url` is given, connections are tunnelled through that proxy. The endpoint must then use HTTPS.
    """

    def __init__(self, endpoint: Endpoint, proxy_url: str | None = None) -> None:
        self._endpoint = endpoint
        self._proxy_url = proxy_url
        self._path_prefix = urlsplit(endpoint.url).path
        # http.client encodes header values as Latin-1, and the service decodes the key as UTF-8.
        self._headers = {name: value.encode().decode("latin-1") for name, value in endpoint.headers.items()}
        self._pool: urllib3.HTTPConnectionPool | None = None
        self._pool_process_id = 0

    def send_request(self, request: Request) -> Response:
        """Return the response, whatever its status. Raise `Unreachable` after a network error."""
        if request.on_chunk is None:
            response = self._open_response(request, preload_content=True)
            return Response(response.status, response.headers, response.data)
        with self._open_response(request, preload_content=False) as response:
            try:
                if not is_export(response.status, response.headers):
                    return Response(response.status, response.headers, response.data)
                for chunk in response.stream():
                    request.on_chunk(chunk)
            except urllib3.exceptions.HTTPError as error:
                raise build_download_error(error) from error
            return Response(response.status, response.headers, b"")

    def close(self) -> None:
        """Close the connections. A later request opens a new pool."""
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def _open_response(self, request: Request, *, preload_content: bool) -> urllib3.BaseHTTPResponse:
        pool = self._pool
        # A forked process that shared its parent's sockets would read responses meant for other processes.
        if pool is None or self._pool_process_id != os.getpid():
            pool = self._pool = self._create_pool()
            self._pool_process_id = os.getpid()
        try:
            return pool.urlopen(
                request.method,
                self._path_prefix + request.path,
                request.body,
                self._headers | request.build_headers(),
                redirect=False,
                timeout=urllib3.Timeout(total=request.timeout_seconds),
                preload_content=preload_content,
            )
        except urllib3.exceptions.HTTPError as error:
            raise self._endpoint.build_network_error(error) from error

    def _create_pool(self) -> urllib3.HTTPConnectionPool:
        if not self._proxy_url:
            return urllib3.connection_from_url(self._endpoint.url, maxsize=MAX_CONNECTIONS, retries=False)
        credentials = urllib3.util.parse_url(self._proxy_url).auth
        headers = urllib3.make_headers(proxy_basic_auth=credentials and unquote(credentials))
        proxy = urllib3.ProxyManager(
            self._proxy_url, proxy_headers=headers, maxsize=MAX_CONNECTIONS, retries=False
        )
        return proxy.connection_from_url(self._endpoint.url)
