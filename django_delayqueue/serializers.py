"""How a payload becomes bytes, and back."""

import json
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar, overload

from .core import conf, encryption, schemas, strict_json
from .exceptions import InvalidArgument, InvalidPayload

T = TypeVar("T")

_decoder = json.JSONDecoder()


class Serializer(Protocol[T]):
    """What a queue needs of a serializer."""

    @property
    def name(self) -> str:
        """Stored with each message. Consumers get only messages of their own serializer's name."""

    def dumps(self, payload: T, /) -> bytes: ...

    def loads(self, data: bytes, /) -> T: ...


class JSON(Generic[T]):
    """Plain JSON values, or a dataclass or Pydantic model that is validated on both ends."""

    @overload
    def __init__(self: "JSON[Any]", schema: None = None, *, name: str = "json") -> None: ...

    @overload
    def __init__(self, schema: type[T], *, name: str = "json") -> None: ...

    def __init__(self, schema: type[T] | None = None, *, name: str = "json") -> None:
        if schema is not None and not schemas.is_schema(schema):
            raise InvalidArgument(f"JSON() takes a dataclass or a Pydantic model, not {schema!r}.")
        self.schema = schema
        self.name = name

    def dumps(self, payload: T, /) -> bytes:
        if self.schema is None:
            return strict_json.dumps(payload)
        if not isinstance(payload, self.schema | dict):
            raise _wrong_type(self.schema, payload)
        strict_json.refuse_huge(payload, "payload")
        data = strict_json.dumps(schemas.flatten(payload))
        # Refuse now what the consumer would refuse later, or would read as something else.
        schemas.require_same(payload, self.loads(data))
        return data

    def loads(self, data: bytes, /) -> T:
        text, end = data.decode(), -1
        # Looking for white space around a small value takes as long as parsing it.
        if text and not text[0].isspace():
            value, end = _decoder.raw_decode(text)
        if end != len(text):
            value = _decoder.decode(text)
        payload: T = value if self.schema is None else schemas.build(self.schema, value)
        return payload


class Text:
    """Strings, stored as UTF-8."""

    name = "text"

    def dumps(self, payload: str, /) -> bytes:
        if not isinstance(payload, str):
            raise _wrong_type(str, payload)
        return payload.encode()

    def loads(self, data: bytes, /) -> str:
        return data.decode()


class Bytes:
    """Bytes, stored as they are."""

    name = "bytes"

    def dumps(self, payload: bytes, /) -> bytes:
        if not isinstance(payload, bytes | bytearray | memoryview):
            raise _wrong_type(bytes, payload)
        return bytes(payload)

    def loads(self, data: bytes, /) -> bytes:
        return data


def encode(serializer: Serializer[T], payload: T) -> tuple[bytes, bool]:
    """Return the bytes to store, and whether payload search can read them."""
    try:
        data = serializer.dumps(payload)
    except InvalidPayload:
        raise
    except Exception as error:
        raise InvalidPayload(f"The payload is not serializable: {_reason(error)}") from error
    if not isinstance(data, bytes):
        raise InvalidPayload(
            f"The serializer {serializer.name!r} returned {type(data).__name__}, not bytes."
        )
    _require_fit(len(data))
    if isinstance(serializer, JSON):
        return data, strict_json.is_searchable(data)
    if data.startswith(encryption.MARK_BYTES):
        raise InvalidPayload(
            f"The payload starts with {encryption.MARK!r}, which marks an encrypted one."
        )
    return data, False


def encode_each(serializer: Serializer[T], payloads: Sequence[T]) -> tuple[list[bytes], list[bool]]:
    """What `encode` gives for each, as two columns."""
    if type(serializer) is JSON and serializer.schema is None:
        written = strict_json.dumps_each(payloads)
        _require_fit(max(map(len, written), default=0))
        return written, list(map(strict_json.is_searchable, written))
    pairs = [encode(serializer, payload) for payload in payloads]
    return [data for data, _ in pairs], [is_searchable for _, is_searchable in pairs]


def _require_fit(size: int) -> None:
    if size > (limit := conf.options().MAX_PAYLOAD_BYTES):
        raise InvalidPayload(
            f"The payload is too large: {size} bytes, and MAX_PAYLOAD_BYTES is {limit}."
        )


def decode(serializer: Serializer[T], data: bytes) -> T:
    """Read a stored payload, encrypted or not, or raise InvalidPayload."""
    if data.startswith(encryption.MARK_BYTES):
        data = encryption.decrypt(data)
    try:
        return serializer.loads(data)
    except Exception as error:
        raise InvalidPayload(f"The payload cannot be decoded: {_reason(error)}") from None


def _wrong_type(expected: type, payload: object) -> InvalidPayload:
    return InvalidPayload(f"The payload must be {expected.__name__}, not {type(payload).__name__}.")


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, InvalidPayload) else f"{type(error).__name__}: {error}"
