"""The spelling of a rate limit."""

import re
from typing import NamedTuple, Self

from ..exceptions import InvalidArgument

_UNITS_MS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_RATE = re.compile(r"([1-9][0-9]{0,8})/([1-9][0-9]{0,4})?([smhd])")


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
