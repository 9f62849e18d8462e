"""The email backend, against a real SMTP server on loopback."""

import re
import socket
from email.message import MIMEPart
from email.mime.image import MIMEImage

import django
import pytest
from aiosmtpd.controller import Controller
from django.core import mail
from django.db import transaction
from django.utils.translation import gettext_lazy

from django_delayqueue import Backoff, ConfigurationError, InvalidPayload, Queue
from django_delayqueue import mail as queued_mail
from django_delayqueue.models import ArchivedMessage, DelayedMessage, Step
from django_delayqueue.testing import drain
from tests.recipes.pages import blocks
from tests.support.tools import ROOT
from tests.support.waiting import wait_until

HAS_MAILERS = django.VERSION >= (6, 1)
OURS = "django_delayqueue.mail.EmailBackend"
SMTP, LOCMEM = (f"django.core.mail.backends.{name}.EmailBackend" for name in ("smtp", "locmem"))
DECLARED = 'from django_delayqueue import Queue; Queue("outgoing-mail", encrypted=True)'


class Server:
    """Keeps what it is sent. `answers` has its next refusals, by command or by recipient."""

    def __init__(self):
        self.accepted, self.refused, self.answers = [], [], {}

    def _refusal(self, to):
        return self.answers[to].pop(0) if self.answers.get(to) else None

    async def handle_MAIL(self, server, session, envelope, address, options):
        if not (refusal := self._refusal("MAIL")):
            envelope.mail_from = address
        return refusal or "250 OK"

    async def handle_RCPT(self, server, session, envelope, address, options):
        if not (refusal := self._refusal(address)):
            envelope.rcpt_tos.append(address)
        return refusal or "250 OK"

    async def handle_DATA(self, server, session, envelope):
        refusal = self._refusal("DATA")
        (self.refused if refusal else self.accepted).append(envelope)
        if refusal == "hang up":
            server.transport.abort()
        return refusal or "250 OK"

    async def handle_QUIT(self, server, session, envelope):
        if self._refusal("QUIT"):
            server.transport.abort()
        return "221 Bye"

    @property
    def recipients(self):
        return [[address[0] for address in each.rcpt_tos] for each in self.accepted]


@pytest.fixture
def smtp():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    controller = Controller(server := Server(), hostname="127.0.0.1", port=port)
    controller.start()
    server.port = port
    yield server
    controller.stop()


@pytest.fixture
def configure(db, settings, smtp):
    """Sets mail up in this Django's way, and returns the real backend."""

    def apply(real=SMTP, **options):
        address = {"host": "127.0.0.1", "port": smtp.port} if real == SMTP else {}
        if HAS_MAILERS:
            settings.MAILERS = {
                "default": {"BACKEND": OURS, "OPTIONS": {"mailer": "real", **options}},
                "real": {"BACKEND": real, "OPTIONS": address},
            }
            return mail.mailers["real"]
        settings.DELAYQUEUE = {"MAIL": {"backend": real, **options}}
        settings.EMAIL_HOST, settings.EMAIL_PORT = "127.0.0.1", smtp.port
        settings.EMAIL_BACKEND = OURS
        return mail.get_connection(real)

    return apply


def work():
    drain(until=3600, raise_errors=False)


def send(to="a", **more):
    return mail.EmailMessage("Hi", "SECRET", to=[f"{n}@example.com" for n in to], **more).send()


def everything():
    email = mail.EmailMultiAlternatives(
        "Grüße aus 東京",
        "Schön.\n.\nFrom here on, 再見",
        gettext_lazy("Teeläden <shop@example.com>"),
        ["Zoë <to@bücher.example>"],
        cc=["cc@example.com"],
        bcc=["hidden@example.com"],
        reply_to=["help@example.com"],
        headers={"X-Order": "7", "Message-ID": "<1@x>", "Date": "Sat, 01 Mar 2031 12:00:00 +0000"},
    )
    email.attach_alternative("<p>Schön <img src='cid:logo'></p>", "text/html")
    email.attach("März.pdf", bytes(range(256)), "application/pdf")
    if django.VERSION >= (6, 0):
        logo = MIMEPart()
        logo.set_content(b"\x89PNG\r\n", "image", "png")
    else:
        logo = MIMEImage(b"\x89PNG\r\n", "png")
    logo["Content-ID"] = "<logo>"
    email.attach(logo)
    return email


@pytest.mark.filterwarnings("error")
def test_a_mail_arrives_as_django_would_send_it_and_is_not_kept(configure, smtp):
    configure().send_messages([everything()])
    assert (everything().send(), len(smtp.accepted)) == (1, 1)
    work()

    direct, queued = (
        (each.mail_from, each.rcpt_tos, re.sub(rb"={15}\d+==", b"boundary", each.content))
        for each in smtp.accepted
    )
    assert queued == direct
    assert (len(queued[1]), b"hidden" in queued[2]) == (3, False)
    assert not DelayedMessage.objects.exists()
    assert not ArchivedMessage.objects.exists()


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_mail_larger_than_a_payload_survives_retries(configure, smtp, settings, encrypted):
    configure(encrypted=encrypted)
    settings.DELAYQUEUE = getattr(settings, "DELAYQUEUE", {}) | {"MAX_PAYLOAD_BYTES": 20_000}
    smtp.answers = {"DATA": ["451 Later"], "b@example.com": ["550 Who?"] * 2}
    send("ab", attachments=[("notes.txt", "SECRET ü\n" * 3000)])
    work()

    dead = ArchivedMessage.objects.failed()
    assert (b"SECRET" in dead.get().payload) != encrypted
    assert dead.requeue() == 1
    work()
    assert smtp.recipients == [["a"], ["b"]]
    [content] = {each.content for each in smtp.refused + smtp.accepted}
    assert content.count(b"SECRET") == 3001
    assert not Step.objects.exists()
    assert not dead.exists()


@pytest.mark.once
@pytest.mark.parametrize(
    ("answers", "delivered", "dead"),
    [
        ({"DATA": ["451 Later", "hang up"]}, ["abc"], None),
        ({"MAIL": ["451 Later", "530 Log in first"]}, ["abc"], None),
        ({"QUIT": ["hang up"]}, ["abc"], None),
        ({"DATA": ["554 Spam"]}, [], "abc"),
        ({"MAIL": ["550 Not you"]}, [], "abc"),
        ({"a": ["550 Who?"], "b": ["550 Who?"], "c": ["550 Who?"]}, [], "abc"),
        ({"b": ["550 Who?"]}, ["ac"], "b"),
        ({"b": ["450 Later"] * 2}, ["ac", "b"], None),
        ({"a": ["450 Later"], "c": ["550 Who?"]}, ["b", "a"], "c"),
        ({"a": ["550 Who?"], "b": ["421 Closing"]}, ["bc"], "a"),
    ],
    ids=str,
)
def test_each_recipient_gets_it_once_or_is_in_a_dead_letter(
    configure, smtp, answers, delivered, dead
):
    configure()
    smtp.answers = {to if to.isupper() else f"{to}@example.com": [*answers[to]] for to in answers}
    send("abc")
    work()

    assert smtp.recipients == list(map(list, delivered))
    assert len({each.content for each in smtp.refused + smtp.accepted}) <= 1  # one Message-ID
    letters = [row.decoded_payload["recipients"] for row in ArchivedMessage.objects.failed()]
    assert letters == ([[f"{name}@example.com" for name in dead]] if dead else [])
    assert not DelayedMessage.objects.exists()


@pytest.mark.once
def test_a_server_that_is_silent_or_down_is_tried_again(configure, smtp, monkeypatch):
    monkeypatch.setattr(queued_mail, "SMTP_TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        smtp.port = silent.getsockname()[1]
        configure(retry=Backoff(first=60))
        send()
        with pytest.raises(OSError, match="timed out"):
            drain()
    with pytest.raises(ConnectionRefusedError):
        drain(until=100)
    assert DelayedMessage.objects.get().failureCount == 2


def test_what_is_queued_and_what_is_not(configure, monkeypatch):
    configure()
    to = ["to@example.com"]
    with transaction.atomic():
        send()
        transaction.set_rollback(True)
    with pytest.raises(ValueError, match="Header values"):
        mail.send_mass_mail([("Fine", "", None, to), ("Two\nlines", "", None, to)])
    with pytest.raises(ValueError, match="Invalid address"):
        send(bcc=["one@example.com, two@example.com"])
    monkeypatch.setattr(queued_mail, "MAX_MAIL_BYTES", 1000)
    with pytest.raises(InvalidPayload, match="the limit is 1000"):
        send(attachments=[("large.bin", bytes(1000))])
    quiet = queued_mail.EmailBackend(fail_silently=True)
    assert quiet.send_messages([mail.EmailMessage("Two\nlines", to=to)]) == 0

    assert mail.send_mass_mail([("To nobody", "", None, []), ("To one", "", None, to)]) == 1
    assert Queue.named("outgoing-mail").messages.count() == 1


@pytest.mark.once
def test_another_backend_gets_the_parts_of_the_mail(configure):
    configure(LOCMEM)
    sent = everything()
    sent.tags = ["receipt"]
    sent.send()
    drain()

    [got] = mail.outbox
    for name in ("subject", "body", "from_email", "to", "cc", "bcc", "extra_headers", "tags"):
        assert getattr(got, name) == getattr(sent, name)
    assert [(text.strip(), kind) for text, kind in got.alternatives] == sent.alternatives
    pdf, logo = got.attachments
    assert pdf == sent.attachments[0]
    assert (logo["Content-ID"], logo.get_payload(decode=True)) == ("<logo>", b"\x89PNG\r\n")
    sent.tags = {object()}
    with pytest.raises(InvalidPayload, match="'tags'"):
        sent.send()


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"encrypt": True}, "no option 'encrypt'"), ({"rate": "fast"}, "rate")],
)
def test_a_wrong_option_is_named(options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        queued_mail.EmailBackend.declare_delay_queue(None, options)


@pytest.mark.once
def test_options_are_not_left_behind_in_a_move_to_mailers(settings):
    settings.MAILERS, settings.DELAYQUEUE = {"smtp": {}}, {"MAIL": {"encrypted": True}}
    with pytest.raises(ConfigurationError, match="move DELAYQUEUE"):
        queued_mail.EmailBackend.declare_delay_queue("default", {"mailer": "smtp"})


@pytest.mark.once
def test_mail_that_would_never_be_sent_as_meant_is_refused(db):
    with pytest.raises(ConfigurationError, match="No worker would send"):
        queued_mail.EmailBackend().send_messages([everything()])
    with pytest.raises(ConfigurationError, match="cannot have a host"):
        queued_mail.EmailBackend(host="127.0.0.1")


@pytest.mark.once
@pytest.mark.parametrize("way", ["settings.py, without MAILERS", "settings.py"][: 1 + HAS_MAILERS])
def test_the_manuals_settings_and_a_worker_send_a_large_attachment(project, smtp, way):
    settings = blocks((ROOT / "docs/mail.md").read_text().split("## Options")[0])[way]
    settings = settings.replace('"localhost", "port": 25', f'"127.0.0.1", "port": {smtp.port}')
    if "without" in way:
        settings += f"EMAIL_HOST, EMAIL_PORT = '127.0.0.1', {smtp.port}"
    with (project.write(DECLARED).folder / "settings.py").open("a") as file:
        file.write(settings)
    project.script("""
        from django.core.mail import EmailMessage

        EmailMessage(to=["to@example.com"], attachments=[("scan.bin", bytes(5_000_000))]).send()
    """)
    assert smtp.accepted == []
    assert b"example.com" not in DelayedMessage.objects.get().payload

    worker = project.worker()
    wait_until(lambda: not DelayedMessage.objects.exists())
    assert (worker.stop(), len(smtp.accepted[0].content) > 6_666_666) == (0, True)
