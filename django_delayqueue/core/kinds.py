"""A kind is a queue's name and its serializer's, as `pKind` holds them: `reminders|json`."""

SEPARATOR = "|"


def kind_of(queue_name: str, serializer_name: str) -> str:
    return queue_name + SEPARATOR + serializer_name


def queue_name_of(kind: str) -> str:
    return kind.partition(SEPARATOR)[0]


def serializer_name_of(kind: str) -> str:
    return kind.partition(SEPARATOR)[2]


def bounds_of(queue_name: str) -> tuple[str, str]:
    """Just the kinds of this name sort between the two."""
    return queue_name + SEPARATOR, queue_name + chr(ord(SEPARATOR) + 1)
