"""MySQL and MariaDB."""

from .server import Server
from .statements import Claimer, DueIndex, GroupIndex, Table
from .upsert import Upsert

__all__ = ["Claimer", "DueIndex", "GroupIndex", "Server", "Table", "Upsert"]
