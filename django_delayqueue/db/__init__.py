"""The only raw SQL and the only vendor checks.

`base` holds what the databases share, and each vendor's module overrides just what differs.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from ..exceptions import ConfigurationError
from .base import Activity, Claimer, DueIndex, GroupIndex, Listener, Server, Session, Table, Upsert
from .base.claimer import InLine, Positions, Probe
from .base.sql import in_callers_transaction, in_transaction
from .columns import ClaimQuery, NewRow, NextDue, Peek, PerRow, RowRef

__all__ = [
    "Activity",
    "ClaimQuery",
    "Dialect",
    "InLine",
    "Listener",
    "NewRow",
    "NextDue",
    "Peek",
    "PerRow",
    "Positions",
    "Probe",
    "RowRef",
    "Session",
    "Table",
    "in_callers_transaction",
    "in_transaction",
]

VENDORS = ("postgresql", "mysql", "sqlite")


class Dialect(NamedTuple):
    """The statements on one model's table, over one connection."""

    table: Table
    upsert: Upsert
    due_index: DueIndex
    claimer: Claimer
    group_index: GroupIndex


def of(connection: BaseDatabaseWrapper, model: type[Model], lease_ms: int | None = None) -> Dialect:
    # Kept on the connection, so that each statement is built once and goes with its thread.
    known: dict[Any, Dialect] = vars(connection).setdefault("delayqueue_dialects", {})
    if (key := (model, lease_ms)) not in known:
        vendor = _vendor(connection)
        table = vendor.Table(vendor.Server(connection), model, lease_ms)
        parts = vendor.Upsert, vendor.DueIndex, vendor.Claimer, vendor.GroupIndex
        known[key] = Dialect(table, *[part(table) for part in parts])
    return known[key]


def server(connection: BaseDatabaseWrapper) -> Server:
    """For any vendor: Django asks fields about every configured database, queue or no queue."""
    kind: type[Server] = _vendor(connection).Server if connection.vendor in VENDORS else Server
    return kind(connection)


def _vendor(connection: BaseDatabaseWrapper) -> ModuleType:
    if connection.vendor not in VENDORS:
        raise ConfigurationError(
            f"Queues need PostgreSQL, MySQL, MariaDB or SQLite, not {connection.display_name}."
        )
    return _module(connection.vendor)


@cache
def _module(vendor: str) -> ModuleType:
    return import_module(f"{__name__}.{vendor}")
