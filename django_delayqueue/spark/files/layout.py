"""How to read a file, and what can be wrong with one."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ...exceptions import InvalidArgument

TIME_COLUMNS = ("scheduled_at", "at")


class BadFile(InvalidArgument):
    """The file as a whole is unreadable or ambiguous, so rejecting some rows would not help."""


@dataclass(frozen=True)
class Layout:
    """The flags of `delayqueue_pipeline import`."""

    tz: str
    key: str = "key"
    at: str | None = None
    priority: str | None = None
    payload: str | None = None
    json_columns: tuple[str, ...] = ()
    date_order: str | None = None
    format: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    group: str | None = None


class Record(NamedTuple):
    place: int
    """The line on which it starts, or in Parquet its row. Both count from 1."""
    raw: Any


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Send At`, ` send-at` and `SEND_AT` are all `send_at`."""
    name = unicodedata.normalize("NFC", name).replace("\ufeff", "").strip().lower()
    return re.sub(r"[\s-]+", "_", name)
