"""The mark on the token of a claim that took places which no declaration calls for.

A limit that is set at run time may be gone by the ack, or unknown to whoever acks. The mark tells
them that there are places to renew and free, so no other ack has to look for any.
"""

# A mark replaces the last character, which is otherwise a hexadecimal digit.
_QUEUE, _GROUP, _BOTH = "q", "g", "x"
_MARKS = _QUEUE, _GROUP, _BOTH


def with_queue_place(token: str) -> str:
    return token[:-1] + (_BOTH if has_group_place(token) else _QUEUE)


def with_group_place(token: str) -> str:
    return token[:-1] + (_BOTH if has_queue_place(token) else _GROUP)


def has_queue_place(token: str | None) -> bool:
    return token is not None and token.endswith((_QUEUE, _BOTH))


def has_group_place(token: str | None) -> bool:
    return token is not None and token.endswith((_GROUP, _BOTH))


def is_marked(token: str | None) -> bool:
    return token is not None and token.endswith(_MARKS)
