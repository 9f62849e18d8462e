"""What the databases share."""

from .claimer import Claimer
from .due_index import DueIndex
from .group_index import GroupIndex
from .server import Listener, Server
from .session import Activity, Session
from .table import Table
from .upsert import Upsert

__all__ = [
    "Activity",
    "Claimer",
    "DueIndex",
    "GroupIndex",
    "Listener",
    "Server",
    "Session",
    "Table",
    "Upsert",
]
