"""What the commands share: text for a terminal, types for argparse, and a check of the database."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Collection, Iterable, Sequence

from django.core.management import CommandError
from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.migrations.executor import MigrationExecutor

from ..db.store import Store


def table(rows: Sequence[Sequence[object]], *, right: Collection[int] = ()) -> str:
    """Lay rows out in columns. The first is the heading. The columns in `right` align right."""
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


# Types for argparse that say what they expected.


def positive_int(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(f"expected a number of seconds, 0 or more, not {text!r}")
    return value


def size(text: str) -> int:
    """A number of bytes, given as 500M or 1.5G."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([KMGT])(?:i?B)?", text, re.IGNORECASE)
    if not match or not (count := int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper()))):
        raise ArgumentTypeError(f"expected a size with its unit, such as 500M or 2G, not {text!r}")
    return count


def names(given: str | list[str] | None) -> list[str]:
    """Names given as `a b`, as `a,b`, or to call_command() as one string."""
    texts = [given] if isinstance(given, str) else given or []
    return list(dict.fromkeys(name.strip() for text in texts for name in text.split(",")))


def require_migrated(stores: Iterable[Store]) -> None:
    """Refuse to go on unless the databases of these stores are reachable and migrated."""
    labels: dict[str, set[str]] = {}
    for store in stores:
        labels.setdefault(store.using, {"django_delayqueue"}).add(store.model._meta.app_label)
    for alias, apps in labels.items():
        try:
            executor = MigrationExecutor(connections[alias])
        except Error as error:
            raise CommandError(f"Cannot reach the database {alias!r}: {error}") from error
        targets = [node for node in executor.loader.graph.leaf_nodes() if node[0] in apps]
        if plan := executor.migration_plan(targets):
            flag = "" if alias == DEFAULT_DB_ALIAS else f" --database {alias}"
            raise CommandError(
                f"The migration {plan[0][0]} has not been applied. Run `manage.py migrate{flag}`."
            )
