from collections.abc import Sequence
from typing import Any

from .. import base
from ..base.sql import in_transaction
from ..base.table import Changes
from ..rows import ClaimQuery


class Claimer(base.Claimer):
    limit_sql = "LIMIT (SELECT %s::bigint)"
    byte_length = "octet_length"

    def claim(self, query: ClaimQuery, stamp: Changes) -> Sequence[Any]:
        due, params = self._due(query)
        changes, more = self._stamp(stamp)
        table, pk = self.table.name, self.table.pk
        # Without MATERIALIZED the subquery may run again for each row, and pass its limit.
        rows = self.table.fetch(
            f"WITH due AS MATERIALIZED ({due}), stamped AS (UPDATE {table} SET {changes} "
            f"WHERE {pk} = ANY(ARRAY(SELECT {pk} FROM due))) "
            f"SELECT * FROM due {self._while_client_reads()}",
            params + more,
        )
        # A filter that joins can give a row more than once.
        return rows if query.where is None else list({row[0]: row for row in rows}.values())

    def _while_client_reads(self) -> str:
        """The rows stay locked until all are sent, which a client that has frozen would prevent."""
        if in_transaction(self.table.connection):  # it is the caller's, or has this setting
            return ""
        return f"WHERE (SELECT set_config('tcp_user_timeout', '{self.table.idle_ms}', true)) <> ''"
