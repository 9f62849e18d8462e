"""A batch that offers one key several times.

One upsert can write a key only once, so such a batch is sent in rounds. The outcomes must be those
of offering its rows one after the other.
"""

from collections.abc import Sequence
from typing import Any

from ..core.iterables import grouped
from ..dialects import NewRow
from ..dialects.columns import COMPARED
from ..offers import Outcome


def plan(rows: Sequence[NewRow]) -> tuple[list[Sequence[int]], dict[int, Outcome]]:
    """Split rows into at most four rounds, none of which repeats a key.

    Returns the indexes of each round's rows, and the outcomes that are known without a query.
    """
    if len({(row.pKind, row.pKey) for row in rows}) == len(rows):
        return [range(len(rows))], {}
    by_key = grouped(range(len(rows)), lambda index: rows[index][:2])
    rounds: list[list[int]] = [[], [], [], []]
    foreseen: dict[int, Outcome] = {}
    for indexes in by_key.values():
        for round_, index in zip(rounds, _worth_sending(rows, indexes, foreseen), strict=False):
            round_.append(index)
    return [round_ for round_ in rounds if round_], foreseen


def _worth_sending(
    rows: Sequence[NewRow], indexes: list[int], foreseen: dict[int, Outcome]
) -> list[int]:
    """Of one key's offers, only the first, and the first that may update, depend on the table."""
    asked, changes = indexes[:1], []
    stored = rows[indexes[0]] if rows[indexes[0]].can_update else None
    for index in indexes[1:]:
        row = rows[index]
        if not row.can_update or (stored is not None and _same(stored, row)):
            foreseen[index] = Outcome.IGNORED
            continue
        if stored is None:
            asked.append(index)
        else:
            foreseen[index] = Outcome.UPDATED
            changes.append(index)
        stored = row
    # The last change alone might match the stored row again, and then would not void its lease.
    return asked + changes[-2:]


def _same(one: NewRow, other: NewRow) -> bool:
    return _compared(one) == _compared(other)


def _compared(row: NewRow) -> list[Any]:
    # psycopg's wrappers of JSON and bytes keep their value in `obj`, and compare by identity.
    own = [repr(getattr(value, "obj", value)) for value in (row.own_columns or {}).values()]
    return [*[getattr(row, name) for name in COMPARED], list(row.own_columns or ()), own]
