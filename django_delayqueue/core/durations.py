"""Lengths of time as people type them, in the admin and on the command line."""

import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"(\d+(?:\.\d+)?) *(s|m|h|d|w|secs?|mins?|seconds?|minutes?|hours?|days?|weeks?) *"


def seconds_in(text: str) -> float | None:
    """From text such as "1h 30m" or "-2 days". None if it is no length of time."""
    text = text.strip().lower()
    if len(text) > 50 or not re.fullmatch(rf"[+-]? *(?:{_PART})+", text):
        return None
    seconds = sum(float(n) * _SECONDS[unit[0]] for n, unit in re.findall(_PART, text))
    return -seconds if text.startswith("-") else seconds
