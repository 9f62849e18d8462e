"""Opening the encrypted columns of a frame: a read, an export or a stream's batch."""

import json
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ..core import encryption
from ..lifecycle import trail


def decrypt_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Decrypt the columns that the batch has, of those that may be encrypted."""
    return pa.record_batch(list(_columns(batch)), schema=batch.schema)


def _columns(batch: pa.RecordBatch) -> Iterator[pa.Array]:
    for name, column in zip(batch.column_names, batch.columns, strict=True):
        is_ours = name in ("payload", "result", "last_error", "trail")
        if is_ours and pc.any(pc.match_substring(column, encryption.MARK)).as_py():
            decrypt = _decrypt_trail if name == "trail" else encryption.decrypt
            column = pa.array(map(decrypt, column.to_pylist()), column.type)
        yield column


def _decrypt_trail(text: str | None) -> str | None:
    return text and json.dumps(trail.with_texts(json.loads(text), encryption.decrypt))
