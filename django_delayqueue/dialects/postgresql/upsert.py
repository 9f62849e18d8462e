from collections.abc import Sequence

from .. import base
from ..base.sql import Sql
from ..columns import OFFERED, NewRow
from .table import Table


class Upsert(base.Upsert):
    table: Table
    rows_per_statement = 2500

    def _source(self, rows: Sequence[NewRow], columns: Sequence[str]) -> Sql:
        if len(rows) == 1 or len(columns) > len(OFFERED):  # a column of arrays cannot be unnested
            return super()._source(rows, columns)
        selected, params = [], []
        for name, values in zip(OFFERED, zip(*rows, strict=True), strict=False):
            field = self.table.fields[name]
            if values.count(values[0]) == len(values):
                sql, more = self.table.constant(field, values[0])
                selected.append(sql)
            else:
                sql, more = self.table.array(field, values)
                selected.append(f"unnest({sql})")
            params += more
        return f"SELECT {', '.join(selected)}", params

    def _key_among(self, keys: Sequence[tuple[str, str]]) -> Sql:
        joined = self.table.sql("(old_row.{pKind} || '|' || old_row.{pKey})")
        return f"{joined} = ANY(%s::text[])", [[f"{kind}|{key}" for kind, key in keys]]

    def _was_inserted(self) -> str:
        return "xmax = 0"
