"""Payloads as text for people, whatever bytes they hold."""

import base64
import json
import pprint
import re
from typing import Any, NamedTuple

from django.utils.text import Truncator
from django.utils.translation import gettext

from ... import serializers
from ...core.kinds import serializer_name_of
from ...core.task_kinds import is_task
from ...exceptions import InvalidPayload
from ...queues import Queue

MAX_SHOWN = 20_000
MAX_SHOWN_BYTES = 1024
MAX_EDITED_BYTES = 256 * 1024

_TASK_PATH = re.compile(rb'{"task": ?"([\w.]+)"')
_unprintable = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f]").search


class Shown(NamedTuple):
    text: str
    is_cut: bool = False
    problem: str | None = None


def why_unreadable(queue: Queue[Any]) -> str | None:
    if serializer_name_of(queue.kind) == queue.serializer.name:
        return None
    return gettext("This project declares no serializer for %s.") % queue.kind


def of_message(queue: Queue[Any], data: bytes) -> Shown:
    if problem := why_unreadable(queue):
        return _of_bytes(data)._replace(problem=problem)
    try:
        value = serializers.decode(queue.serializer, data)
    except InvalidPayload as error:
        return _of_bytes(data)._replace(problem=_cut(str(error), 1000).text)
    if isinstance(queue.serializer, serializers.JSON):
        # A large payload is not indented: that is slow, and only its start is shown.
        return _cut(_indented(data) if len(data) <= MAX_EDITED_BYTES else data.decode())
    if isinstance(value, bytes | str):
        return _of_bytes(value if isinstance(value, bytes) else _encodable(value))
    return of_value(value)


def of_value(value: Any) -> Shown:
    try:
        return _cut(json.dumps(value, indent=2, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError):
        return _cut(pprint.pformat(value, depth=20))


def as_call(kind: str, data: bytes) -> str | None:
    """A task of django.tasks as `shop.tasks.send(1, to='x')`. Nothing is imported for it."""
    if not is_task(kind):
        return None
    try:
        call = json.loads(bytes(data))
        named = [f"{name}={_brief(value)}" for name, value in call["kwargs"].items()]
        return _cut(f"{call['task']}({', '.join([*map(_brief, call['args']), *named])})", 500).text
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        path = _TASK_PATH.match(data)  # a list reads only the start of a payload
        return f"{path[1].decode()}(…)" if path else None


def _brief(value: Any) -> str:
    return Truncator(repr(value)[:200]).chars(100)


def for_editing(queue: Queue[Any], data: bytes) -> tuple[str, bool]:
    """The text for a form, and whether it is Base64 because a text area would change it."""
    text = _as_text(data)
    if text is not None and isinstance(queue.serializer, serializers.JSON):
        return _encodable(_indented(data)).decode(), False
    if text is None or "\r" in text:
        return base64.encodebytes(data).decode(), True
    return text, False


def from_text(queue: Queue[Any], text: str, is_base64: bool) -> Any:
    """The payload that a consumer would get. Raises InvalidPayload if it would get none."""
    if problem := why_unreadable(queue):
        raise InvalidPayload(problem)
    data = text.replace("\r\n", "\n").encode()
    if is_base64:
        try:
            data = base64.b64decode(b"".join(data.split()), validate=True)
        except ValueError:
            raise InvalidPayload(gettext("The payload is not valid Base64.")) from None
    payload = serializers.decode(queue.serializer, data)
    serializers.encode(queue.serializer, payload)
    return payload


def _indented(data: bytes) -> str:
    try:
        return json.dumps(json.loads(data), indent=2, ensure_ascii=False)
    except (ValueError, RecursionError):
        return data.decode()


def _as_text(data: bytes) -> str | None:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return None
    return None if _unprintable(text) else text


def _of_bytes(data: bytes) -> Shown:
    if (text := _as_text(data)) is not None:
        return _cut(text)
    lines = []
    for start in range(0, min(len(data), MAX_SHOWN_BYTES), 16):
        line = data[start : start + 16]
        letters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in line)
        lines.append(f"{start:04x}  {line.hex(' '):<47}  {letters}")
    return Shown("\n".join(lines), len(data) > MAX_SHOWN_BYTES)


def _cut(text: str, most: int = MAX_SHOWN) -> Shown:
    return Shown(_encodable(text[:most]).decode(), len(text) > most)


def _encodable(text: str) -> bytes:
    """JSON from another program may hold a lone surrogate, which no page can be encoded with."""
    return text.encode(errors="backslashreplace")
