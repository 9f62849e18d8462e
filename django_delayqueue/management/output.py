"""Text for an operator's terminal."""

from collections.abc import Collection, Sequence


def table(rows: Sequence[Sequence[object]], *, right: Collection[int] = ()) -> str:
    """The first row is the heading. The columns numbered in `right` are aligned that way."""
    texts = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]

    def line(row: list[str]) -> str:
        cells = [(str.rjust if i in right else str.ljust)(row[i], n) for i, n in enumerate(widths)]
        return "  ".join(cells).rstrip()

    return "\n".join(map(line, texts))


def printable(text: str) -> str:
    """Escape control characters, since any program may have written a name in the database."""
    return text if text.isprintable() else repr(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
