"""MySQL and MariaDB.

InnoDB locks every row that a statement passes, so the table is clustered on (pKind, pKey), rows
are addressed by that key, and each locking statement is told which index to use.
"""

from .claimer import Claimer
from .due_index import DueIndex
from .group_index import GroupIndex
from .server import Server
from .table import Table
from .upsert import Upsert

__all__ = ["Claimer", "DueIndex", "GroupIndex", "Server", "Table", "Upsert"]
