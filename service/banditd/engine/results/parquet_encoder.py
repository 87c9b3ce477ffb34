"""The process that encodes one Parquet export. In a worker, pyarrow would keep 60 to 100 MB for good.

Its input has one JSON value per line: the column types by name, then the columns of each page, then null.
It answers each line with a line that has a length, and that many bytes of the file.
"""

import io
import sys

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

BYTES_PER_ROW_GROUP = 4 * 1024 * 1024
"""Before compression. It is about 60,000 decisions."""

_ARROW_TYPES = {
    "identifier": pa.string(),
    "text": pa.string(),
    "time": pa.timestamp("ms", "UTC"),
    "number": pa.float64(),
    "integer": pa.int32(),
    "boolean": pa.bool_(),
}


def encode_pages() -> None:
    values = map(orjson.loads, sys.stdin.buffer)
    schema = pa.schema({name: _ARROW_TYPES[kind] for name, kind in next(values, {}).items()})
    output = io.BytesIO()
    writer = pq.ParquetWriter(output, schema, compression="zstd")
    _send_output(output)
    batches, buffered_bytes = [], 0
    for columns in values:
        if columns is not None:
            batches.append(pa.record_batch(columns, schema=schema))
            buffered_bytes += batches[-1].nbytes
        if batches and (columns is None or buffered_bytes >= BYTES_PER_ROW_GROUP):
            writer.write_table(pa.Table.from_batches(batches))
            batches, buffered_bytes = [], 0
        if columns is None:
            writer.close()
        _send_output(output)


def _send_output(output: io.BytesIO) -> None:
    """Send the buffer's content, and empty it. The writer counts the file's offsets by itself."""
    sys.stdout.buffer.write(b"%d\n%s" % (output.tell(), output.getvalue()))
    sys.stdout.buffer.flush()
    output.seek(0)
    output.truncate()


if __name__ == "__main__":
    encode_pages()
