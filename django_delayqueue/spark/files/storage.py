"""Opening a file, here or at a URL, as bytes or as text."""

import io
import os
import re
from typing import Any, NamedTuple

import chardet
from pyarrow import fs

BLOCK = 1 << 20
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")

_SAMPLE = 4096
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


class File(NamedTuple):
    system: Any
    path: str
    size: int
    partition: dict[str, str | None]
    """The columns in folder names such as `country=de`, below the folder that was named."""

    def open(self) -> Any:
        compression = _COMPRESSIONS.get(os.path.splitext(self.path)[1].lower())
        return self.system.open_input_stream(self.path, compression, buffer_size=BLOCK)

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return bytes(stream.read(size))

    def text(self, encoding: str) -> io.TextIOWrapper:
        """Bytes that do not fit the encoding come as surrogates: see `require_decoded`."""
        return io.TextIOWrapper(self.open(), encoding, "surrogateescape", newline="")

    def encoding(self, *, whole: bool) -> str:
        """With `whole`, going by the first accents, however far down they are."""
        with self.open() as stream:
            blocks = iter(lambda: stream.read(_SAMPLE), b"") if whole else ()
            sample = next((b + stream.read(_SAMPLE) for b in blocks if not b.isascii()), None)
        found = chardet.detect(
            sample or self.head(2 * _SAMPLE), include_encodings=ENCODINGS, compat_names=False
        )
        return found["encoding"] or "utf-8"


def locate(path: str) -> tuple[Any, str]:
    if "://" not in path:
        return fs.LocalFileSystem(), os.path.abspath(path)
    system, inner = fs.FileSystem.from_uri(re.sub(r"^s3[an]:", "s3:", path))
    return system, inner


def require_decoded(text: str) -> None:
    if not text.isascii() and (found := re.search("[\udc80-\udcff]", text)):
        raise ValueError(
            f"The byte {ord(found[0]) - 0xDC00:#x} does not fit the encoding of the rest of the "
            "file. Mend it, or name the encoding with --encoding."
        )
