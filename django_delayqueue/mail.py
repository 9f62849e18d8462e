"""An email backend that stores mail as messages, for a worker to pass to the real backend.

A mail is rendered once, where it is sent, so every attempt has the same bytes and Message-ID.
"""

import logging
import smtplib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from email import message_from_bytes, policy
from email.message import EmailMessage as Mime
from email.mime.base import MIMEBase
from typing import Any, TypedDict

import django
from django.conf import settings
from django.core import mail
from django.core.mail.backends import smtp
from django.core.mail.backends.base import BaseEmailBackend

from . import serializers
from .core import conf, encryption, spec, strict_json
from .db import transactions
from .db.store import Store
from .envelope import Envelope
from .exceptions import ConfigurationError, InvalidArgument, InvalidPayload
from .lifecycle.lease import Lease
from .queues import Queue
from .retry import Backoff, Fail

__all__ = ["EmailBackend"]

logger = logging.getLogger("django_delayqueue")

QUEUE = "outgoing-mail"
QUEUE_OPTIONS = spec.OPTIONS.keys() - {"serializer", "delivery", "model"}
SMTP_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
RETRY = Backoff(max_attempts=80, first=30)
"""About three days, as mail servers go on trying."""
SMTP_TIMEOUT = 300
"""In seconds. Django has none by default, so a silent server would keep a thread for ever."""
MAX_MAIL_BYTES = 50 * 1024 * 1024

Refusals = Mapping[str, tuple[int, bytes]]
"""The server's code and words for each recipient that it did not take."""


class Payload(TypedDict):
    """A stored mail."""

    sender: str
    recipients: list[str]
    """Those who have yet to get it: of to, cc and bcc."""
    refused: list[str]
    """Those whom the server has refused for good, while others are still being tried."""
    mime: str
    """The rendered mail, with one character for each byte."""
    more: int
    """How many further pieces of `mime` there are. They are the message's events."""
    attributes: dict[str, Any]
    """Those of the mail that are not its content, such as `subject` or a provider's `tags`."""


class EmailBackend(BaseEmailBackend):
    """Stores each mail in a queue, in the caller's transaction."""

    def __init__(self, fail_silently: bool = False, **options: Any) -> None:
        # The other options were read as the queue was declared.
        alias = options.get("alias")
        super().__init__(**{"alias": alias} if alias else {})
        self.fail_silently = fail_silently
        self._queue_name = _queue_name(alias)
        given = {name for name, value in options.items() if value is not None}
        if own := given & {"host", "port", "username", "password"}:
            raise ConfigurationError(
                f"Queued mail cannot have a {min(own)}. Give that to the backend that sends it."
            )

    @classmethod
    def declare_delay_queue(cls, alias: str | None, options: Mapping[str, Any]) -> None:
        """Make the queue of a mailer, or for None that of EMAIL_BACKEND, known to the worker."""
        where = "DELAYQUEUE['MAIL']" if alias is None else f"MAILERS[{alias!r}]['OPTIONS']"
        own = {each: options[each] for each in options.keys() & QUEUE_OPTIONS}
        target = "backend" if alias is None else "mailer"
        if unknown := options.keys() - {target, *own}:
            known = [target, *sorted(QUEUE_OPTIONS)]
            raise ConfigurationError(f"{where} has no option {min(unknown)!r}: use {known}.")
        if alias is not None and options.get("mailer") not in set(settings.MAILERS) - {alias}:  # type: ignore[misc]
            raise ConfigurationError(f"{where} needs 'mailer': the alias of the one that sends.")
        if alias is not None and conf.options().MAIL is not None:
            raise ConfigurationError(f"With MAILERS, move DELAYQUEUE['MAIL'] to {where}.")
        earlier = Queue.named(name := _queue_name(alias))
        if not earlier.handlers:  # the project may have written Queue(name, encrypted=True)
            own = earlier._given_options() | own
        try:
            queue = Queue[Any](name, **{"retry": RETRY, **own})
        except InvalidArgument as error:
            raise ConfigurationError(f"{where}: {error}") from None
        queue.handler(Courier(options.get("mailer"), options.get("backend", SMTP_BACKEND)))

    def send_messages(self, email_messages: Sequence[mail.EmailMessage]) -> int:
        """Store all of these or none, and return how many had recipients."""
        try:
            queue = Queue.named(self._queue_name)
            if not (queue.handlers and isinstance(courier := queue.handlers[0].function, Courier)):
                raise ConfigurationError("No worker would send this mail: set DELAYQUEUE['MAIL'].")
            real = courier.backend()
            payloads = [_render(each, real) for each in email_messages if each.recipients()]
            store = Store.of(queue)

            def store_all() -> None:
                with store.table.transaction(savepoint=True):
                    for payload in payloads:
                        _offer(queue, payload)

            transactions.run(store.connection, store_all, may_repeat=False)
        except Exception:
            if not self.fail_silently:
                raise
            # Not an error, which the log might try to mail to the admins.
            logger.warning("Could not queue a mail.", exc_info=True)
            return 0
        return len(payloads)


def _queue_name(alias: str | None) -> str:
    return QUEUE if alias in (None, "default") else f"{QUEUE}-{alias}"


def _render(email: mail.EmailMessage, real: BaseEmailBackend) -> Payload:
    """Render a mail as Django's SMTP backend would, and raise what that would raise."""
    sender, *recipients = map(str, [email.from_email, *email.recipients()])
    if django.VERSION >= (6, 0):
        data = email.message(policy=policy.SMTP).as_bytes()  # type: ignore[call-arg,unused-ignore]
    else:
        data = email.message().as_bytes(linesep="\r\n")  # type: ignore[call-arg,unused-ignore]
    for address in [sender, *recipients] if isinstance(real, smtp.EmailBackend) else ():
        if django.VERSION >= (6, 0):
            real.prep_address(address)  # type: ignore[attr-defined,unused-ignore]
        else:
            mail.message.sanitize_address(address, "utf-8")
    if len(data) > MAX_MAIL_BYTES:
        raise InvalidPayload(f"The mail has {len(data)} bytes, and the limit is {MAX_MAIL_BYTES}.")
    attributes: dict[str, Any] = {
        "subject": str(email.subject),
        **{name: list(map(str, getattr(email, name))) for name in ("to", "cc", "bcc", "reply_to")},
        "extra_headers": {name: str(value) for name, value in email.extra_headers.items()},
    }
    if not isinstance(real, smtp.EmailBackend):
        attributes.update(_added_attributes(email))
    return Payload(
        sender=sender,
        recipients=recipients,
        refused=[],
        mime=data.decode("latin-1"),
        more=0,
        attributes=attributes,
    )


def _added_attributes(email: mail.EmailMessage) -> Iterator[tuple[str, object]]:
    """The attributes that Django's mail lacks. Those that are not JSON cannot be stored."""
    usual = {*dir(mail.EmailMultiAlternatives()), "anymail_status"}
    for name in sorted(vars(email).keys() - usual):
        value = getattr(email, name)
        if name.startswith("_") or isinstance(value, type):  # Anymail's "not set" is a class
            continue
        strict_json.dumps(value, f"mail's attribute {name!r}")
        yield name, value


def _offer(queue: Queue[Any], payload: Payload) -> None:
    """Offer a mail. What a payload cannot hold goes in events, which last as long as it does."""
    size, mime = conf.options().MAX_PAYLOAD_BYTES // 8, payload["mime"]  # JSON may take 6 for one
    first, *rest = [mime[start : start + size] for start in range(0, len(mime), size)]
    key = queue.offer({**payload, "mime": first, "more": len(rest)}).key
    for piece in rest:
        queue.send_event(key, "piece", piece)


# The worker's side


class Courier:
    """The handler of a queue of mail."""

    def __init__(self, mailer: str | None, path: str) -> None:
        self.mailer, self.path = mailer, path

    def backend(self) -> BaseEmailBackend:
        """The backend that really sends."""
        real: BaseEmailBackend = (
            mail.mailers[self.mailer] if self.mailer else mail.get_connection(self.path)  # type: ignore[attr-defined,unused-ignore]
        )
        if isinstance(real, EmailBackend):
            raise ConfigurationError("Queued mail would only be passed to another queue.")
        return real

    def __call__(self, message: Envelope[Payload]) -> None:
        payload = message.payload
        pieces = [message.receive_event("piece") for _ in range(payload["more"])]
        email = RenderedMail("".join([payload["mime"], *pieces]).encode("latin-1"), payload)
        real = self.backend()
        if isinstance(real, smtp.EmailBackend):
            _settle(message, *_send_by_smtp(real, email))
        elif not real.send_messages([email.taken_apart()]):
            raise ConnectionError(f"{type(real).__module__} did not send the mail.")


def _send_by_smtp(real: smtp.EmailBackend, email: "RenderedMail") -> tuple[list[str], Refusals]:
    """Send a mail. Return the recipients who did not get it, and any reason for each."""
    refusals: dict[str, tuple[int, bytes]] = {}
    real.fail_silently, real.timeout = False, real.timeout or SMTP_TIMEOUT
    try:
        real.open()
        client: Any = real.connection
        sendmail = client.sendmail

        def noting_refusals(sender: str, to: list[str], *args: Any, **kwargs: Any) -> None:
            """Django drops what `sendmail` returns if only some recipients were refused."""
            found: Refusals = {}
            try:
                found = sendmail(sender, to, *args, **kwargs)
            except smtplib.SMTPRecipientsRefused as error:
                found = error.recipients
                raise
            finally:
                pairs = zip(email.recipients(), to, strict=False)
                refusals.update({ours: found[sent] for ours, sent in pairs if sent in found})

        client.sendmail = noting_refusals
        real.send_messages([email])
    except smtplib.SMTPRecipientsRefused:  # the server may have hung up before it heard of all
        return email.recipients(), refusals
    except (smtplib.SMTPSenderRefused, smtplib.SMTPDataError) as error:
        if _is_permanent(error.smtp_code):
            raise Fail(f"The server has refused the mail: {error}") from error
        raise
    finally:
        with suppress(OSError):  # a failed goodbye must not have it sent again
            real.close()
    return list(refusals), refusals


def _settle(message: Envelope[Payload], unsent: list[str], refusals: Refusals) -> None:
    """Leave only the unserved recipients in the message. It then retries, or is a dead letter."""
    payload = message.payload
    for_good = [each for each, (code, _) in refusals.items() if _is_permanent(code)]
    again = [each for each in unsent if each not in for_good]
    refused = [*payload["refused"], *for_good]
    if not (again or refused):
        return
    # A dead letter has the refused ones as its recipients, so that Retry tries just those.
    left = {"recipients": again or refused, "refused": refused if again else []}
    _rewrite(message._lease, {**payload, **left})
    if again:
        raise smtplib.SMTPRecipientsRefused(dict(refusals))
    raise Fail(f"The server has refused {refused}: {refusals or 'see the earlier attempts'}")


def _rewrite(lease: Lease, payload: Mapping[str, object]) -> None:
    """Change the payload of a running message, which keeps its lease and its count of failures."""
    store = lease.store
    data, is_json = serializers.encode(store.spec.serializer, payload)
    if lease.is_secret:
        data, is_json = encryption.encrypt(data), False
    changes = {"payload": data, "payloadIsJson": is_json}
    store.run(lambda: store.table.update(store.kind, [lease], changes))


def _is_permanent(code: int) -> bool:
    return code >= 500 and code != 530  # which asks for a login, and is no fault of the mail's


class RenderedMail(mail.EmailMultiAlternatives):
    """A mail that renders to the bytes that were stored."""

    def __init__(self, data: bytes, payload: Payload) -> None:
        super().__init__(from_email=payload["sender"])
        self._data, self._recipients = data, payload["recipients"]
        vars(self).update(payload["attributes"])

    def recipients(self) -> list[str]:
        return self._recipients

    def message(self, **options: Any) -> Any:
        mime: Any = message_from_bytes(self._data, policy=policy.default)
        mime.as_bytes = lambda *args, **kwargs: self._data
        return mime

    def taken_apart(self) -> "RenderedMail":
        """Fill in the bodies and attachments, for a backend that passes those to an API."""
        has_body = False
        for part in _leaves(self.message()):
            kind, disposition = part.get_content_type(), part.get_content_disposition()
            if disposition == "inline" or "Content-ID" in part:
                self.attachments.append(_as_attachable(part))
            elif disposition == "attachment":
                self.attach(part.get_filename(), part.get_content(), kind)
            elif has_body or not kind.startswith("text/"):
                self.attach_alternative(part.get_content(), kind)
            else:
                self.body = part.get_content().replace("\r\n", "\n").removesuffix("\n")
                self.content_subtype, has_body = part.get_content_subtype(), True
        return self


def _leaves(part: Mime) -> Iterator[Mime]:
    """The parts of a mail that have content. An attached mail is one part."""
    if part.get_content_maintype() != "multipart":
        yield part
        return
    for inner in part.iter_parts():
        yield from _leaves(inner)  # type: ignore[arg-type]


def _as_attachable(part: Mime) -> Mime | MIMEBase:
    """A part in the class that this Django attaches."""
    if django.VERSION >= (6, 0):
        return part
    legacy = MIMEBase(part.get_content_maintype(), part.get_content_subtype())
    legacy.set_payload(part.get_payload())
    for name, value in part.items():
        del legacy[name]
        legacy[name] = str(value)
    return legacy
