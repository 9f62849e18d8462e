"""On PostgreSQL, a plain claim or ack is one statement, and needs no transaction around it.

A queue's statistics are always stale, so the statements leave the planner no choice: they have
no joins, and they hide array sizes and limits in subqueries, which makes an index look best.
"""

from .claimer import Claimer
from .due_index import DueIndex
from .group_index import GroupIndex
from .server import Server
from .table import Table
from .upsert import Upsert

__all__ = ["Claimer", "DueIndex", "GroupIndex", "Server", "Table", "Upsert"]
