from .. import base
from ..base.sql import Sql
from ..rows import ClaimQuery
from .table import Table


class Claimer(base.Claimer):
    table: Table

    def _compile(self, query: ClaimQuery) -> Sql:
        sql, params = super()._compile(query)
        return sql.replace(f"FROM {self.table.name}", f"FROM {self.table.polled}", 1), params
