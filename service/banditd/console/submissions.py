"""Execute a form submission once, however often the browser sends it and whichever workers receive it.

Each page puts a random `nonce` into its forms. The first request with a given session, path and body inserts
a row, and stores its response there. The others wait for that response and repeat it. It is encrypted under
a key that is derived from the request, because it can contain the secret of a new API key.
"""

import asyncio
import hmac
import json
from base64 import urlsafe_b64encode
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cryptography.fernet import Fernet
from starlette.requests import Request
from starlette.responses import Response

from banditd.console.session import Session
from banditd.engine.admin.sessions import SessionAdmin
from banditd.errors import ConflictError, UnavailableError

POLL_INTERVAL_SECONDS = 0.05
RESPONSE_TIMEOUT_SECONDS = 20


async def submit_once(
    sessions: SessionAdmin, session: Session, request: Request, execute: Callable[[], Awaitable[Response]]
) -> Response:
    """Return the response of `execute`, or of its earlier call for an identical request that succeeded."""
    message = f"{session.id} {request.url.path} ".encode() + await request.body()
    request_secret = hmac.digest(session.csrf_token.encode(), message, "sha512")
    submission_id, cipher = request_secret[:32].hex(), Fernet(urlsafe_b64encode(request_secret[32:]))
    try:
        stored_response = await _claim_or_wait(sessions, submission_id)
    except UnavailableError:
        return await execute()  # The handler reports the outage on its form, which keeps the typed text.
    if stored_response is not None:
        status_code, headers, body = json.loads(cipher.decrypt(stored_response))
        return Response(body, status_code, headers)
    ciphertext = None
    try:
        response = await execute()
        if response.status_code < 400:
            parts = response.status_code, dict(response.headers), bytes(response.body).decode()
            ciphertext = cipher.encrypt(json.dumps(parts).encode()).decode()
        return response
    finally:
        with suppress(UnavailableError):  # The row stays pending, so a repeated request is refused.
            await sessions.complete_submission(submission_id, ciphertext)


async def _claim_or_wait(sessions: SessionAdmin, submission_id: str) -> str | None:
    """Return the stored response, or None if the caller must execute the submission."""
    deadline = asyncio.get_running_loop().time() + RESPONSE_TIMEOUT_SECONDS
    while not await sessions.claim_submission(submission_id):
        if stored_response := await sessions.find_submission_response(submission_id):
            return stored_response
        if asyncio.get_running_loop().time() > deadline:
            raise ConflictError(
                "this form was already submitted, and its outcome is unknown; check whether it took effect"
            )
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
    return None
