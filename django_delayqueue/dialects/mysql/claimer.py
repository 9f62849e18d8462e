from .. import base
from ..base.sql import Sql
from ..rows import Wanted
from .table import Table


class Claimer(base.Claimer):
    table: Table

    def _compile(self, wanted: Wanted) -> Sql:
        sql, params = super()._compile(wanted)
        return sql.replace(f"FROM {self.table.name}", f"FROM {self.table.polled}", 1), params
