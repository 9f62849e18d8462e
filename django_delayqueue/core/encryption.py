"""Encrypting what is stored, with the Fernet recipe of the `cryptography` package.

A stored value says whether it is encrypted: it is then `$delayqueue$KEY$TOKEN`, where KEY names the
key. So reading needs no declaration, and one table can hold both sorts. Neither JSON nor an error's
text can start like that, and `serializers.encode` refuses a payload that does.
"""

from base64 import urlsafe_b64encode
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.crypto import salted_hmac

from ..exceptions import CannotDecrypt, ConfigurationError
from . import conf

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

Stored = TypeVar("Stored", bytes, str, bytes | None, str | None)

MARK = "$delayqueue$"
MARK_BYTES = MARK.encode()
HEAD_LENGTH = len(MARK) + 9
"""That of the mark and the key's name, which is enough to tell whether a value can be read."""

NEEDS_EXTRA = "Encryption needs a package: pip install 'django-delayqueue[cryptography]'."


class Key(NamedTuple):
    """What is derived from one secret. No part gives that secret away."""

    head: bytes
    """How the values start that it has encrypted."""
    fernet_key: bytes
    salt: bytes
    """For hashes of secret values."""

    @classmethod
    def of(cls, secret: str | bytes) -> "Key":
        name, key, salt = (
            salted_hmac(f"django_delayqueue.encryption.{use}", "", secret, algorithm="sha256")
            for use in ("name", "key", "salt")
        )
        head = f"{MARK}{name.hexdigest()[:8]}$".encode()
        return cls(head, urlsafe_b64encode(key.digest()), salt.digest())

    def __repr__(self) -> str:
        return f"<Key {_name_in(self.head)}>"


class Ciphertext(str):
    """Stands in for a value that is still encrypted, so that saving its row loses nothing."""


_derived: list[Key] = []


def keyring() -> list[Key]:
    """The project's keys. The first encrypts."""
    if not _derived:
        secrets = conf.options().ENCRYPTION_KEYS
        use(list(map(Key.of, secrets or [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS])))
    return _derived


def use(derived: list[Key]) -> None:
    """Take the keys of another process, as Spark's do, which may lack the project's settings."""
    _derived[:] = derived


def is_encrypted(value: object) -> bool:
    """Whether a stored value is, in any type that a driver gives."""
    if isinstance(value, str):
        return value.startswith(MARK)
    return isinstance(value, bytes | memoryview) and bytes(value[: len(MARK)]) == MARK_BYTES


def encrypt(value: Stored) -> Stored:
    """Encrypt with the first key. None, and what is encrypted already, stay as they are."""
    if value is None or is_encrypted(value):
        return value
    key = keyring()[0]
    data = key.head + _fernet(key.fernet_key).encrypt(_bytes_of(value))
    return data.decode() if isinstance(value, str) else data


def decrypt(value: Stored) -> Stored:
    """Return what was encrypted, or any other value as it is. Raises CannotDecrypt."""
    if value is None or not is_encrypted(value):
        return value
    stored = _bytes_of(value)
    try:
        fernet = _fernet(key_for(stored).fernet_key)
    except ImproperlyConfigured as error:  # no package or no secret: another process may have them
        raise CannotDecrypt(str(error)) from None
    from cryptography.fernet import InvalidToken

    try:
        data = fernet.decrypt(stored[HEAD_LENGTH:])
    except InvalidToken:
        raise CannotDecrypt("It has been changed since it was encrypted.") from None
    return data.decode() if isinstance(value, str) else data


def require_readable(value: object) -> None:
    """Raise CannotDecrypt for a field's value that was left encrypted as its row was loaded."""
    if isinstance(value, Ciphertext):
        decrypt(str(value))


def readable(payload: bytes) -> bytes:
    """The payload in clear. One that no key opens stays as it is, and so differs from any other."""
    try:
        return decrypt(payload)
    except CannotDecrypt:
        return payload


def renewed(value: Stored, *, is_secret: bool) -> Stored:
    """A stored value under the first key, if it is encrypted or ought to be."""
    if value is None or not is_encrypted(value):
        return encrypt(value) if is_secret else value
    return value if _bytes_of(value).startswith(keyring()[0].head) else encrypt(decrypt(value))


def lacks_key(stored: str | bytes) -> bool:
    """Whether a value was encrypted with a key that is not here. Its head is enough to tell."""
    return is_encrypted(stored) and not any(_bytes_of(stored).startswith(k.head) for k in keyring())


def key_for(value: str | bytes) -> Key:
    """The key of an encrypted value, of which the head is enough. Raises CannotDecrypt."""
    stored = _bytes_of(value)
    for key in keyring():
        if stored.startswith(key.head):
            return key
    raise CannotDecrypt(
        f"It was encrypted with the key {_name_in(stored)!r}, which this process lacks. Put its "
        'secret back in SECRET_KEY_FALLBACKS, or in DELAYQUEUE["ENCRYPTION_KEYS"] if that is set.'
    )


def _name_in(stored: bytes) -> str:
    return stored[len(MARK) : HEAD_LENGTH - 1].decode(errors="replace")


def _bytes_of(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


@cache
def _fernet(key: bytes) -> "Fernet":
    try:
        from cryptography.fernet import Fernet  # only here, so that plain queues do not load it
    except ImportError:
        raise ConfigurationError(NEEDS_EXTRA) from None
    return Fernet(key)


@receiver(setting_changed)
def _forget_keys(setting: str, **kwargs: object) -> None:
    if setting in ("DELAYQUEUE", "SECRET_KEY", "SECRET_KEY_FALLBACKS"):
        _derived.clear()
