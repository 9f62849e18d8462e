"""The spelling of a rate limit."""

import re
from typing import NamedTuple, Self

from ..exceptions import InvalidArgument

_UNITS_MS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_RATE = re.compile(r"([1-9][0-9]{0,8})/([1-9][0-9]{0,4})?([smhd])")
# A handler starts a moment after its claim, and the limit is a promise about starts.
_START_MARGIN_MS = 25
_LONGEST_AHEAD_MS = 500


class Rate(NamedTuple):
    """At most `starts` messages start in any `period_ms`."""

    starts: int
    period_ms: int

    @classmethod
    def parse(cls, rate: object) -> Self:
        if isinstance(rate, cls):
            return rate
        match = _RATE.fullmatch(rate) if isinstance(rate, str) else None
        if match is None:
            raise InvalidArgument(
                f'rate must look like "100/m" or "5/10s", per s, m, h or d, not {rate!r}.'
            )
        starts, units, unit = match.groups()
        return cls(int(starts), int(units or 1) * _UNITS_MS[unit])

    @property
    def ahead_ms(self) -> int:
        """How long a claimed message may wait for a thread. Its start counts that much longer."""
        return min(self.period_ms // 20, _LONGEST_AHEAD_MS)

    def counts_until(self, start_by: int) -> int:
        """Rounded up to a hundredth of the period, so that any rate needs at most 100 rows."""
        step = self.period_ms // 100
        return -(-(start_by + self.period_ms + _START_MARGIN_MS) // step) * step
