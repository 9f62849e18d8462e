from collections.abc import Sequence
from typing import Any

from .. import base
from ..base.group_index import Probe
from .table import array_literal


class GroupIndex(base.GroupIndex):
    def _read(self, kinds: Sequence[str], groups: Sequence[str], probe: Probe) -> Sequence[Any]:
        each = [(kind, *ends) for kind in kinds for ends in probe.ranges]
        lookups = " UNION ALL ".join([f"({self._lookup('listed.name', probe)})"] * len(each))
        return self.table.fetch(
            "SELECT found.* FROM unnest((SELECT %s::text[])) listed (name), "
            f"LATERAL ({lookups}) found",
            [array_literal(groups), *[param for some in each for param in some]],
        )
