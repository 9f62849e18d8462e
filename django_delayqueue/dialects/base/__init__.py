"""What the databases share."""

from .claimer import Claimer
from .scout import Scout
from .server import Listener, Server
from .table import Table
from .upsert import Upsert

__all__ = ["Claimer", "Listener", "Scout", "Server", "Table", "Upsert"]
