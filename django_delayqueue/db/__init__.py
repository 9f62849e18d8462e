"""The only raw SQL and the only vendor checks.

`base` holds what the databases share, and each vendor overrides just what differs.
The rest of the package reaches a queue's table through a `store.Store`.
"""

from functools import cache
from types import ModuleType
from typing import NamedTuple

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


class Dialect(NamedTuple):
    """The statements on one model's table, over one connection."""

    table: Table
    upsert: Upsert
    due_index: DueIndex
    claimer: Claimer
    group_index: GroupIndex


def of(connection: BaseDatabaseWrapper, model: type[Model], lease_ms: int | None = None) -> Dialect:
    """The statements on a model's table. `lease_ms` limits how long their transactions may idle."""
    # Kept on the connection, so that each statement is built once and goes with its thread.
    known: dict[object, Dialect] = vars(connection).setdefault("delayqueue_dialects", {})
    if (key := (model, lease_ms)) not in known:
        if (vendor := _module(connection.vendor)) is None:
            raise ConfigurationError(
                f"Queues need PostgreSQL, MySQL, MariaDB or SQLite, not {connection.display_name}."
            )
        table = vendor.Table(vendor.Server(connection), model, lease_ms)
        parts = vendor.Upsert, vendor.DueIndex, vendor.Claimer, vendor.GroupIndex
        known[key] = Dialect(table, *[part(table) for part in parts])
    return known[key]


def server(connection: BaseDatabaseWrapper) -> Server:
    """The server of any connection. Django asks fields about databases with no queue too."""
    vendor = _module(connection.vendor)
    kind: type[Server] = vendor.Server if vendor else Server
    return kind(connection)


@cache
def _module(vendor: str) -> ModuleType | None:
    """Import only the vendor that is in use: Python may have been built without sqlite3."""
    if vendor == "postgresql":
        from . import postgresql

        return postgresql
    if vendor == "mysql":
        from . import mysql

        return mysql
    if vendor == "sqlite":
        from . import sqlite

        return sqlite
    return None
