"""What the databases share."""

from .claimer import Claimer, DueIndex, GroupIndex
from .server import Activity, Listener, Server, Session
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
