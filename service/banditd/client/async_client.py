"""The client whose methods are coroutines, over aiohttp."""

import asyncio
from collections.abc import Callable
from typing import Self

import aiohttp

from banditd.client.endpoint import MAX_CONNECTIONS, Request, Response, build_download_error, is_export
from banditd.client.errors import Unreachable
from banditd.client.operations import BaseClient
from banditd.client.protocol import Steps


class AsyncClient(BaseClient):
    """An asyncio client. One instance can be shared between the tasks of one event loop."""

    _session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run_steps(self, steps: Steps[object]) -> object:
        try:
            step = next(steps)
            while True:
                if isinstance(step, Request):
                    try:
                        response = await self._send_request(step)
                    except Unreachable as error:
                        step = steps.throw(error)
                    else:
                        step = steps.send(response)
                else:
                    await asyncio.sleep(step)
                    step = next(steps)
        except StopIteration as stop:
            return stop.value

    async def _send_request(self, request: Request) -> Response:
        endpoint, seconds = self._protocol.endpoint, request.timeout_seconds
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=MAX_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=endpoint.headers,
        )
        try:
            async with self._session.request(
                request.method,
                endpoint.url + request.path,
                data=request.body,
                headers=request.build_headers(),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(connect=seconds, sock_read=seconds)
                if request.on_chunk
                else aiohttp.ClientTimeout(seconds),
            ) as response:
                if request.on_chunk and is_export(response.status, response.headers):
                    await _stream_body(response, request.on_chunk)
                    return Response(response.status, response.headers, b"")
                return Response(response.status, response.headers, await response.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise endpoint.build_network_error(error) from error


async def _stream_body(response: aiohttp.ClientResponse, on_chunk: Callable[[bytes], object]) -> None:
    try:
        async for chunk in response.content.iter_any():
            await asyncio.to_thread(on_chunk, chunk)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise build_download_error(error) from error
