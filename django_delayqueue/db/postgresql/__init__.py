"""PostgreSQL."""

from .server import Server
from .statements import Claimer, DueIndex, GroupIndex, Table, Upsert

__all__ = ["Claimer", "DueIndex", "GroupIndex", "Server", "Table", "Upsert"]
