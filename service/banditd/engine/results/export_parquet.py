"""Stream an export as Parquet, through a `parquet_encoder` process. It needs the `parquet` extra."""

import asyncio
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncGenerator
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import orjson

from banditd.engine.results.export import Export, convert_to_milliseconds
from banditd.errors import NotFoundError, TooManyRequestsError, UnavailableError

MAX_ENCODERS = 2
"""Per worker. Each takes about 100 MB."""
ENCODER_WAIT_SECONDS = 20
"""Less than the time for which the clients wait for a response."""


async def stream_parquet(export: Export, encoder_slots: asyncio.Semaphore) -> AsyncGenerator[bytes]:
    """Yield the file in chunks, some of them empty. The first is yielded only after a successful query."""
    if find_spec("pyarrow") is None:
        raise NotFoundError(
            "Parquet exports need pyarrow: run `pip install 'banditd[parquet]'` on the server, or export CSV"
        )
    try:
        await asyncio.wait_for(encoder_slots.acquire(), ENCODER_WAIT_SECONDS)
    except TimeoutError:
        raise TooManyRequestsError(
            f"a worker encodes at most {MAX_ENCODERS} Parquet exports at once; retry when one has finished"
        ) from None
    encoder = None
    try:
        # In its own session, it does not get the terminal's Ctrl+C. It exits when its input is closed.
        encoder = await asyncio.create_subprocess_exec(
            sys.executable,
            "-Pm",
            f"{__package__}.parquet_encoder",
            stdin=PIPE,
            stdout=PIPE,
            start_new_session=True,
        )
        chunk = await _encode_value(encoder, export.column_types)
        async for page in export.read_pages():
            if page:
                columns = [
                    convert_to_milliseconds(page[name]).view(np.int64) if kind == "time" else page[name]
                    for name, kind in export.column_types.items()
                ]
                chunk += await _encode_value(encoder, columns)
            yield chunk
            chunk = b""
        yield await _encode_value(encoder, None)
    finally:
        encoder_slots.release()
        if encoder:
            with suppress(ProcessLookupError):
                encoder.kill()


async def _encode_value(encoder: Process, value: object) -> bytes:
    assert encoder.stdin
    assert encoder.stdout
    try:
        encoder.stdin.write(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n")
        return await encoder.stdout.readexactly(int(await encoder.stdout.readline()))
    except (EOFError, RuntimeError, ValueError) as error:  # uvloop raises RuntimeError for a closed pipe.
        raise UnavailableError("the Parquet encoder has exited; see the server log for the cause") from error
