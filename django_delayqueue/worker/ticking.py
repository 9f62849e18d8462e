"""The chore that keeps the declared schedules installed."""

from collections.abc import Sequence

from ..operations.store import Store
from .chores import Chore


def chores(stores: Sequence[Store]) -> dict[str, Chore]:
    return {}
