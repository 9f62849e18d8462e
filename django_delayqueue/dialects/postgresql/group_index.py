from collections.abc import Sequence
from typing import Any

from .. import base
from ..base.group_index import Positions
from .table import array_literal


class GroupIndex(base.GroupIndex):
    def _read(
        self,
        kinds: Sequence[str],
        groups: Sequence[str],
        ranges: Sequence[Positions],
        depth: int,
        direction: str,
    ) -> Sequence[Any]:
        probe = self._probe("%s", "listed.name", "%s", "%s", direction)
        probes = [(kind, *ends) for kind in kinds for ends in ranges]
        lookups = " UNION ALL ".join([f"({probe} LIMIT {depth})"] * len(probes))
        return self.table.fetch(
            "SELECT probe.* FROM unnest((SELECT %s::text[])) listed (name), "
            f"LATERAL ({lookups}) probe",
            [array_literal(groups), *[param for each in probes for param in each]],
        )
