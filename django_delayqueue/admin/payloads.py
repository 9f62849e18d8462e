"""Payloads as text for people, whatever bytes they hold."""

import base64
import json
import pprint
import re
from typing import Any, NamedTuple

from django.utils.text import Truncator
from django.utils.translation import gettext

from .. import serializers
from ..core import conf, encryption, strict_json
from ..core.kinds import is_celery, is_task, serializer_name_of
from ..exceptions import CannotDecrypt, InvalidPayload
from ..queues import Queue
from . import display

MAX_SHOWN = 20_000
MAX_SHOWN_BYTES = 1024
MAX_EDITED_BYTES = 256 * 1024

_STRING = rb'("(?:[^"\\]|\\.)*")'
_CELERY_CALL = re.compile(
    rb'{"headers":{"task":%b(?:,"argsrepr":%b,"kwargsrepr":%b)?' % (_STRING, _STRING, _STRING)
)
_TASK_PATH = re.compile(rb'{"task": ?"([\w.]+)"')
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}:,]|[^][{}:,"\s]+')
_EMPTY = re.compile(r"(?<=[{[])\n *\n *")
# Python reads such a number as zero or rounds it, but a database may refuse it.
_has_extreme_number = re.compile(rb"[0-9][eE]-[0-9]{3,}(?:[]},]|$)|\.[0-9]{300}").search
_unprintable = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f]").search


class Shown(NamedTuple):
    """Text for a page, whether it was cut short, and why it could not be decoded."""

    text: str
    is_cut: bool = False
    problem: str | None = None


def why_unreadable(queue: Queue[Any]) -> str | None:
    """Why this project cannot decode the queue's payloads, or None if it can."""
    if serializer_name_of(queue.kind) == queue.serializer.name:
        return None
    problem = gettext("This project declares no serializer for this queue's format, “%s”.")
    return problem % format_name(queue.kind)


def format_name(kind: str) -> str:
    name = serializer_name_of(kind)
    return "JSON" if name == "json" else name or gettext("none")


def of_message(queue: Queue[Any], data: bytes) -> Shown:
    """A stored payload, decoded if possible, or else as its text or its bytes."""
    data = encryption.readable(data)
    if problem := why_unreadable(queue):
        return _of_bytes(data)._replace(problem=problem)
    try:
        value = _decode(queue, data)
    except InvalidPayload as error:
        return _of_bytes(data)._replace(problem=_cut(display.payload_problem(error), 1000).text)
    if isinstance(queue.serializer, serializers.JSON):
        # A large payload is not indented: that is slow, and only its start is shown.
        return _cut(_indented(data) if len(data) <= MAX_EDITED_BYTES else data.decode())
    if isinstance(value, bytes | str):
        return _of_bytes(value if isinstance(value, bytes) else _encodable(value))
    return of_value(value)


def of_value(value: object) -> Shown:
    """A decoded value, as indented JSON if possible."""
    try:
        return _cut(json.dumps(value, indent=2, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError):
        return _cut(pprint.pformat(value, depth=20))


def as_call(kind: str, data: bytes) -> str | None:
    """A task as `shop.tasks.send(1, to='x')`. Nothing is imported for it."""
    data = encryption.readable(bytes(data))
    if is_celery(kind):
        return _celery_call(data)
    if not is_task(kind):
        return None
    try:
        call = json.loads(bytes(data))
        named = [f"{name}={_brief(value)}" for name, value in call["kwargs"].items()]
        return _cut(f"{call['task']}({', '.join([*map(_brief, call['args']), *named])})", 500).text
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        path = _TASK_PATH.match(data)  # a list reads only the start of a payload
        return f"{path[1].decode()}(…)" if path else None


def without_arguments(call: str | None) -> str | None:
    return call and f"{call.partition('(')[0]}(…)"


def _celery_call(data: bytes) -> str | None:
    """Describe a Celery task's call from its headers, since its body may be a pickle."""
    if not (found := _CELERY_CALL.match(data)):
        return None
    name, args, kwargs = (json.loads(part or b"null") for part in found.groups())
    if args is None:  # a list reads only the start of a payload
        return f"{name}(…)"
    shown = [re.sub(r"^[([]|,?[])]$", "", args), "" if kwargs == "{}" else f"**{kwargs}"]
    return _cut(f"{name}({', '.join(filter(None, shown))})", 500).text


def _brief(value: object) -> str:
    return Truncator(repr(value)[:200]).chars(100)


def for_editing(queue: Queue[Any], data: bytes) -> tuple[str, bool]:
    """The text for a form, and whether it is Base64 because a text area would change it."""
    text = _as_text(data := encryption.readable(data))
    if text is not None and isinstance(queue.serializer, serializers.JSON):
        return _encodable(_indented(data)).decode(), False
    if text is None or "\r" in text:
        return base64.encodebytes(data).decode(), True
    return text, False


def is_unchanged(queue: Queue[Any], data: bytes, text: str, is_base64: bool) -> bool:
    """Whether a form holds what it was opened with. A browser posts each line's end as CRLF."""
    opened, was_base64 = for_editing(queue, data)
    return (_with_newlines(text), is_base64) == (_with_newlines(opened), was_base64)


def from_text(queue: Queue[Any], text: str, is_base64: bool) -> tuple[bytes, bool]:
    """The bytes to store, and whether a search can read them. Raises InvalidPayload.

    The serializer only checks them. To store what it makes of them would round long numbers, and
    drop the fields that its schema does not know.
    """
    if problem := why_unreadable(queue):
        raise InvalidPayload(problem)
    data = _with_newlines(text).encode()
    if is_base64:
        try:
            data = base64.b64decode(b"".join(data.split()), validate=True)
        except ValueError:
            raise InvalidPayload(gettext("The payload is not valid Base64.")) from None
    if encryption.is_encrypted(data):  # or whoever has a ciphertext could have it decrypted here
        raise InvalidPayload(gettext("The payload must not be encrypted already."))
    value, is_json = _decode(queue, data), isinstance(queue.serializer, serializers.JSON)
    if is_json:  # not its typed value, which need not be writable: a secret is only ever read
        serializers.encode(serializers.JSON(), serializers.decode(serializers.JSON(), data))
    else:
        serializers.encode(queue.serializer, value)
    if is_json and not display.json_problem(data):
        data = _encodable("".join(_tokens(data)))
    if len(data) > conf.options().MAX_PAYLOAD_BYTES:
        raise InvalidPayload(gettext("The payload is too large."))
    return data, is_json and strict_json.is_searchable(data) and not _has_extreme_number(data)


def _decode(queue: Queue[Any], data: bytes) -> object:
    try:
        return serializers.decode(queue.serializer, data)
    except CannotDecrypt:
        raise
    except InvalidPayload as error:
        if isinstance(queue.serializer, serializers.JSON) and (why := display.json_problem(data)):
            raise InvalidPayload(f"{gettext('The payload cannot be decoded.')} {why}") from error
        raise


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _tokens(data: bytes) -> list[str]:
    """Split valid JSON into tokens. Numbers keep their digits, which parsing them would round."""
    return [
        json.dumps(json.loads(token), ensure_ascii=False) if "\\" in token else token
        for token in _TOKEN.findall(data.decode())
    ]


def _indented(data: bytes) -> str:
    """Indent JSON without parsing it, so that saving an edit changes no other value."""
    if display.json_problem(data):
        return data.decode()
    parts, depth = [], 0
    for token in _tokens(data):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        line = "\n" + "  " * min(depth, strict_json.MAX_DEPTH)
        if token in ("}", "]"):
            parts.append(line + token)
        else:
            parts.append(token + (line if token in ("{", "[", ",") else " " * (token == ":")))
    return _EMPTY.sub("", "".join(parts))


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
    """Encode text, escaping any lone surrogate, which JSON from another program may hold."""
    return text.encode(errors="backslashreplace")
