"""JSON and Parquet, and what every format has in common."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from fnmatch import fnmatchcase
from posixpath import basename, dirname
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ..values import plain
from .layout import BadFile, File, Layout, Record, locate, plain_name

BLOCK_ROWS = 2000
MAX_DOCUMENT_BYTES = 100 << 20


class Format:
    """`records` only finds the rows, so that a task can pass quickly over other tasks' shares."""

    unit = "line"

    def __init__(self, file: File, layout: Layout, encoding: str) -> None:
        self.file, self.layout, self.encoding = file, layout, encoding

    def __str__(self) -> str:
        raise NotImplementedError

    def records(self) -> Iterator[Record]:
        raise NotImplementedError

    def values(self, raw: Any) -> dict[str, Any]:
        """By column. Raises ValueError for a bad row."""
        raise NotImplementedError

    def show(self, raw: Any) -> str:
        """The row as the file of rejects has it."""
        return as_json(raw)

    def share(self, index: int, count: int) -> Iterator[Record]:
        return (each for each in self.records() if each.number // BLOCK_ROWS % count == index)


class JSONLines(Format):
    def __str__(self) -> str:
        return "JSON Lines"

    def records(self) -> Iterator[Record]:
        with closing(self.file.lines(self.encoding)) as lines:
            is_first = True
            for number, line in enumerate(lines, 1):
                if line := line.strip().lstrip("\ufeff"):
                    if is_first and (line == "{" or line.startswith("[")):
                        raise BadFile(
                            "It is one JSON document, and JSON Lines has an object on each line. "
                            "Pass --format json for an array, or convert it, as with jq -c."
                        )
                    is_first = False
                    yield Record(number, line)

    def values(self, raw: str) -> dict[str, Any]:
        return _object(parse_json(raw, "The line"), "The line")

    def show(self, raw: str) -> str:
        return raw


class JSONArray(Format):
    unit = "item"

    def __str__(self) -> str:
        return "a JSON array"

    def records(self) -> Iterator[Record]:
        size = len(self.file.head(MAX_DOCUMENT_BYTES + 1))
        require_small(size, "A JSON array", "Convert it to JSON Lines, as with jq -c '.[]'.")
        text = "".join(self.file.lines(self.encoding)).lstrip("\ufeff")
        try:
            items = parse_json(text, "It")
        except ValueError as error:
            raise BadFile(str(error)) from None
        if not isinstance(items, list):
            raise BadFile("It is JSON, but not an array of rows.")
        yield from map(Record._make, enumerate(items, 1))

    def values(self, raw: Any) -> dict[str, Any]:
        return _object(raw, "The item")


class Parquet(Format):
    unit = "row"

    def __str__(self) -> str:
        return "Parquet"

    def records(self) -> Iterator[Record]:
        return self.share(0, 1)

    def share(self, index: int, count: int) -> Iterator[Record]:
        with self.file.system.open_input_file(self.file.path) as stream:
            table = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
            # Spark's default type for timestamps is in UTC, though it does not say so.
            in_utc = {c.path.split(".")[0] for c in table.schema if c.physical_type == "INT96"}
            start = 1
            for number, batch in enumerate(table.iter_batches(BLOCK_ROWS)):
                if number % count == index:
                    rows = rows_of(batch, self.layout, in_utc)
                    yield from map(Record._make, enumerate(rows, start))
                start += len(batch)

    def values(self, raw: dict[str, Any]) -> dict[str, Any]:
        return raw


def rows_of(batch: pa.RecordBatch, layout: Layout, in_utc: Collection[str] = ()) -> list[Any]:
    def column(name: str) -> list[Any]:
        is_payload = plain_name(name) == plain_name(layout.payload or "payload")
        if is_payload and pa.types.is_binary(batch[name].type):
            return list(batch[name].to_pylist())
        return plain(batch[name], naive_is_utc=name in in_utc)

    names = batch.schema.names
    return [dict(zip(names, row, strict=True)) for row in zip(*map(column, names), strict=True)]


def require_small(size: int, what: str, advice: str) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise BadFile(f"{what} may be up to {MAX_DOCUMENT_BYTES >> 20} MiB unpacked. {advice}")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"{what} is nested too deep.") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise ValueError(
            f"{what} is not JSON: {error.msg} at {line}character {error.colno}."
        ) from None


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object.")
    return value


# JOINED The files that a path stands for: one, those in a folder, or those that a glob matches.

_NULL = "__HIVE_DEFAULT_PARTITION__"
_HIDDEN = ("_", ".", "~$")  # such as _SUCCESS, .crc, and Excel's mark on an open workbook
_TABLE_LOGS = {
    "Delta Lake": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata/*.metadata.json",
    "Paimon": "snapshot/snapshot-*",
}

_has_wildcard = re.compile(r"[*?[]").search


def find(path: str) -> list[File]:
    system, root = locate(path)
    named = [system.get_file_info(root)]
    if named[0].type == fs.FileType.NotFound:
        if not (wildcard := _has_wildcard(root)):
            raise BadFile("There is no such file or folder.")
        if "**" in root:
            raise BadFile("A glob cannot have **. Write */ for each level, or name a folder.")
        root, pattern = dirname(root[: wildcard.start()]), root
        if not (named := _glob(system, root, pattern.removeprefix(root))):
            raise BadFile("No file has that name, or matches it as a glob.")
    files = [
        File(system, info.path, info.size, _partition(info.path.removeprefix(root)))
        for each in named
        for info in ([each] if each.is_file else _within(system, each.path))
    ]
    if not files:
        raise BadFile("The folder holds no files.")
    _refuse_tables(system, root, files)
    return sorted(files, key=lambda file: file.path)


def _glob(system: Any, root: str, pattern: str) -> list[Any]:
    found = [system.get_file_info(root)]
    for part in pattern.strip("/").split("/"):
        folders = [each.path for each in found if each.type == fs.FileType.Directory]
        if not _has_wildcard(part):
            found = system.get_file_info([f"{folder}/{part}" for folder in folders])
            continue
        found = [
            info
            for folder in folders
            for info in system.get_file_info(fs.FileSelector(folder))
            if fnmatchcase(info.base_name, part)
            and (part.startswith(_HIDDEN) or not info.base_name.startswith(_HIDDEN))
        ]
    return [each for each in found if each.type != fs.FileType.NotFound]


def _within(system: Any, folder: str) -> Iterator[Any]:
    logs = _glob(system, folder, "_spark_metadata/*")
    committed = set(_committed(system, logs))
    for info in system.get_file_info(fs.FileSelector(folder, recursive=True)):
        parts = info.path.removeprefix(folder).split("/")
        is_data = info.is_file and info.size and not any(p.startswith(_HIDDEN) for p in parts)
        if is_data and (not logs or info.base_name in committed):
            yield info


def _committed(system: Any, logs: Iterable[Any]) -> Iterator[str]:
    """The files in the log of a stream's sink. Any others are left from batches that failed."""
    for log in logs:
        lines = File(system, log.path, log.size, {}).lines("utf-8")
        entries = [parse_json(line, log.path) for line in lines if line.startswith("{")]
        yield from (unquote(basename(entry["path"])) for entry in entries)


def _partition(below_root: str) -> dict[str, str | None]:
    pairs = [part.split("=", 1) for part in below_root.split("/")[:-1] if "=" in part]
    return {unquote(name): None if text == _NULL else unquote(text) for name, text in pairs}


def _refuse_tables(system: Any, root: str, files: list[File]) -> None:
    """A table keeps the files of its old versions, and only its log says which rows are gone."""
    folders = set()
    for folder in {dirname(file.path) for file in files}:
        # The path may name a part of a table: a partition, or Iceberg's folder of data.
        while len(folder) > len(root) or re.search(r"=|^data$", basename(folder)):
            folders.add(folder)
            folder = dirname(folder)
        folders.add(folder)
    for folder in sorted(each for each in folders if each and "=" not in basename(each)):
        for name, log in _TABLE_LOGS.items():
            if _glob(system, folder, log):
                raise BadFile(
                    f"{folder} is a table of {name}, whose files also hold the rows that were "
                    f"deleted from it. Read it with --table, in a Spark session that has {name}."
                )
