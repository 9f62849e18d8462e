"""What the databases share."""

from .claimer import Claimer
from .scout import Scout
from .server import Listener, Server
from .session import Activity, Session
from .table import Table
from .upsert import Upsert

__all__ = ["Activity", "Claimer", "Listener", "Scout", "Server", "Session", "Table", "Upsert"]
