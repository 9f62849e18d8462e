"""Finding files, here or at a URL, and opening them as text."""

import codecs
import io
import os
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyarrow import fs

from .layout import BadFile

BLOCK = 1 << 20

_NULL = "__HIVE_DEFAULT_PARTITION__"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class File(NamedTuple):
    system: Any
    path: str
    size: int
    partition: dict[str, str | None]
    """The columns in folder names such as `country=de`, below the folder that was named."""

    def head(self, size: int) -> bytes:
        with self.system.open_input_stream(self.path) as stream:
            return bytes(stream.read(size))

    def text(self, encoding: str) -> io.TextIOWrapper:
        """Bytes that do not fit the encoding come as surrogates: see `require_decoded`."""
        stream = self.system.open_input_stream(self.path, buffer_size=BLOCK)
        return io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")

    def encoding(self, *, whole: bool) -> str:
        """By the byte-order mark, else by the first block that is not ASCII."""
        with self.system.open_input_stream(self.path) as stream:
            block = stream.read(BLOCK)
            for mark, encoding in _MARKS:
                if block.startswith(mark):
                    return encoding
            if block.count(0) > len(block) / 4:
                return "utf-16-le" if block[1::2].count(0) > block[::2].count(0) else "utf-16-be"
            while whole and block and block.isascii():
                block = stream.read(BLOCK)
            block += stream.read(3)  # the rest of a character that the block has cut
        if block.isascii() or not block.decode(errors="ignore").isascii():
            # Other alphabets make valid UTF-8 by chance, but less often than they fail to.
            text = block.decode(errors="replace")
            if text.count("\ufffd") <= len(re.findall(r"[^\0-\x7f\ufffd]", text)):
                return "utf-8"
        if re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", block):
            raise BadFile(
                "It is neither UTF-8 nor Western European text. "
                "Name its encoding, as in --encoding cp1251 or --encoding shift_jis."
            )
        return "cp1252"


def locate(path: str) -> tuple[Any, str]:
    if "://" not in path:
        return fs.LocalFileSystem(), os.path.abspath(path)
    system, inner = fs.FileSystem.from_uri(re.sub(r"^s3[an]:", "s3:", path))
    return system, inner


def find(path: str) -> list[File]:
    """One file, or those in a folder but for the likes of `_SUCCESS` and `.crc`."""
    system, root = locate(path)
    info = system.get_file_info(root)
    if info.type == fs.FileType.NotFound:
        raise BadFile("There is no such file or folder.")
    if info.is_file:
        return [File(system, root, info.size, {})]
    files = []
    for info in system.get_file_info(fs.FileSelector(root, recursive=True)):
        parts = info.path.removeprefix(root).strip("/").split("/")
        if info.is_file and info.size and not any(part.startswith(("_", ".")) for part in parts):
            pairs = [part.split("=", 1) for part in parts[:-1] if "=" in part]
            partition = {
                unquote(name): None if text == _NULL else unquote(text) for name, text in pairs
            }
            files.append(File(system, info.path, info.size, partition))
    if not files:
        raise BadFile("The folder holds no files.")
    return sorted(files, key=lambda file: file.path)


def require_decoded(text: str) -> None:
    if not text.isascii() and (found := re.search("[\udc80-\udcff]", text)):
        raise ValueError(
            f"The byte {ord(found[0]) - 0xDC00:#x} does not fit the encoding of the rest of the "
            "file. Mend it, or name the encoding with --encoding."
        )
