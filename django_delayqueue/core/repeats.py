"""Values that are small in memory and huge as JSON, because they hold one part many times over."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from ..exceptions import InvalidPayload
from . import conf

_SCALARS = frozenset({int, float, bool, type(None)})
_FEW_PARTS, _SHORT_TEXT = 20_000, 1000


def refuse_huge(value: Any, what: str) -> None:
    """Raise if the repeats alone are too large. The rest costs no more than its size in memory."""
    # Most values are plain and small, and it costs far less to see that than to measure them.
    parts = [value]
    for part in parts:
        kind = type(part)
        if kind in _SCALARS or (kind is str and len(part) < _SHORT_TEXT):
            continue
        if kind is dict:
            parts += part.values()
        elif kind is list or kind is tuple:
            parts += part
        else:
            break
        if len(parts) > _FEW_PARTS:
            break
    else:
        return
    try:
        _Measure(what).size(value)
    except RecursionError:
        raise InvalidPayload(f"The {what} is nested too deep.") from None


class _Measure:
    def __init__(self, what: str) -> None:
        self.what = what
        # Headers and a table's own columns are not bound by a limit that was lowered for payloads.
        self.limit = max(conf.options().MAX_PAYLOAD_BYTES, conf.Options.MAX_PAYLOAD_BYTES)
        self.repeated = 0
        # By id. Each value is kept too, or its id could pass to another.
        self.seen: dict[int, tuple[int, Any]] = {}

    def size(self, value: Any) -> int:
        """The fewest bytes that its JSON can have."""
        if id(value) in self.seen:
            size, _ = self.seen[id(value)]
            self.repeated += size
            if self.repeated > self.limit:
                raise InvalidPayload(
                    f"The {self.what} is too large: the parts that it repeats "
                    f"come to over {self.limit} bytes."
                )
            return size
        self.seen[id(value)] = 0, value  # a value that holds itself is for the encoder to refuse
        size = len(value) if isinstance(value, str | bytes) else 0
        for part in _parts(value):
            size += 2
            if type(part) is str and len(part) < _SHORT_TEXT:
                size += len(part)
            elif type(part) not in _SCALARS:
                size += self.size(part)
        self.seen[id(value)] = size, value
        return size


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, str | bytes):
        return ()
    if isinstance(value, dict | Mapping):
        return (*value, *value.values())
    if isinstance(value, list | Sequence | Set):
        return value
    if isinstance(value, type):
        return ()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    if hasattr(value, "model_validate_json"):  # a Pydantic model
        left_out = {name for name, field in type(value).model_fields.items() if field.exclude}
        given = {**vars(value), **(value.model_extra or {})}
        return [part for name, part in given.items() if name not in left_out]
    return ()
