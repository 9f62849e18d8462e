"""Finding, opening and writing files, here or at a URL."""

import codecs
import csv
import io
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import chain
from posixpath import basename, dirname
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from ..options import PipelineError
from ..values import parse_json
from .layout import BadFile

BLOCK = 1 << 20
UNREADABLE = (BadFile, OSError, UnicodeError, pa.ArrowException)

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}

# A decoder works on blocks, so its own error could not say which line holds the bad bytes.
_BAD_BYTES = "\udcff"
codecs.register_error("delayqueue.mark", lambda error: (_BAD_BYTES, error.end))

_NULL = "__HIVE_DEFAULT_PARTITION__"
_HIDDEN = ("_", ".", "~$")  # such as _SUCCESS, .crc, and Excel's mark on an open workbook
_TABLE_LOGS = {
    "Delta Lake": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata/*.metadata.json",
    "Paimon": "snapshot/snapshot-*",
}

_has_wildcard = re.compile(r"[*?[]").search


class File(NamedTuple):
    """A file of an import. It is unpacked as it is read, if its name says that it is packed."""

    system: fs.FileSystem
    path: str
    size: int
    partition: dict[str, str | None]
    """The columns in folder names such as `country=de`, below the folder that was named."""

    def open(self) -> pa.NativeFile:
        compression = _COMPRESSIONS.get(os.path.splitext(self.path)[1].lower())
        return self.system.open_input_stream(self.path, compression, buffer_size=BLOCK)

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return bytes(stream.read(size))

    def encoding(self, given: str | None) -> str:
        """Return what its byte-order mark says, or else the given encoding, or else UTF-8."""
        head = self.head(4)
        marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if head.startswith(marks))
        return next(marked, given or "utf-8")

    def lines(self, encoding: str, most: int | None = None) -> Generator[str, None, None]:
        """Decode the file, or its first `most` characters. Bytes that do not fit are refused."""
        with io.TextIOWrapper(self.open(), encoding, "delayqueue.mark", newline="") as text:
            lines = io.StringIO(text.read(most), newline="") if most else text
            for number, line in enumerate(lines, 1):
                if _BAD_BYTES in line or (number == 1 and "\0" in line):
                    name = encoding.removesuffix("-sig").upper()
                    raise BadFile(
                        f"The text on line {number} is not {name}. Mend that line, or name the "
                        "file's encoding with --encoding. For a file from Excel, that is usually "
                        "--encoding cp1252."
                    )
                yield line


def find(path: str) -> list[File]:
    """List the files that a path stands for: one, those in a folder, or those that match a glob."""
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


def locate(path: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of a path or a URL, and the path within it."""
    if "://" not in path:
        return fs.LocalFileSystem(), os.path.abspath(path)
    system, inner = fs.FileSystem.from_uri(re.sub(r"^s3[an]:", "s3:", path))
    return system, inner


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Put the path before the message of any error in reading or writing it."""
    try:
        yield
    except UNREADABLE as error:
        raise PipelineError(f"{path}: {error}") from error


def write_csv(path: str, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    with naming(path):
        system, inner = locate(path)
        stream = system.open_output_stream(inner)
    with io.TextIOWrapper(stream, "utf-8", newline="") as text:
        csv.writer(text).writerows(map(_as_text, row) for row in chain([header], rows))


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if str(cell).lstrip().startswith(("=", "+", "-", "@")) else cell


def _glob(system: fs.FileSystem, root: str, pattern: str) -> list[fs.FileInfo]:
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


def _within(system: fs.FileSystem, folder: str) -> Iterator[fs.FileInfo]:
    """Yield a folder's files of data, at any depth."""
    logs = _glob(system, folder, "_spark_metadata/*")
    committed = set(_committed(system, logs))
    for info in system.get_file_info(fs.FileSelector(folder, recursive=True)):
        parts = info.path.removeprefix(folder).split("/")
        is_data = info.is_file and info.size and not any(p.startswith(_HIDDEN) for p in parts)
        if is_data and (not logs or info.base_name in committed):
            yield info


def _committed(system: fs.FileSystem, logs: Iterable[fs.FileInfo]) -> Iterator[str]:
    """Yield the files in the log of a stream's sink. Any others are left from failed batches."""
    for log in logs:
        lines = File(system, log.path, log.size, {}).lines("utf-8")
        entries = [parse_json(line, log.path) for line in lines if line.startswith("{")]
        yield from (unquote(basename(entry["path"])) for entry in entries)


def _partition(below_root: str) -> dict[str, str | None]:
    pairs = [part.split("=", 1) for part in below_root.split("/")[:-1] if "=" in part]
    return {unquote(name): None if text == _NULL else unquote(text) for name, text in pairs}


def _refuse_tables(system: fs.FileSystem, root: str, files: list[File]) -> None:
    """Refuse the files of a table such as Delta Lake, whose log alone says which rows are gone."""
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
