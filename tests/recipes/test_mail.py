import email
import email.policy
import re

import django
import pytest

from django_delayqueue.models import DelayedMessage
from tests.recipes.pages import blocks, section
from tests.recipes.smtp import smtp_server

pytestmark = pytest.mark.once

PAGE = "mail.md"
RECIPE = section(PAGE, "Send Django's mail through a queue").replace("shop.", "app.")
EVERYTHING = r"""
    import django
    from email.message import MIMEPart
    from email.mime.image import MIMEImage
    from django.core.mail import EmailMultiAlternatives
    from django.utils.translation import gettext_lazy

    sent = EmailMultiAlternatives(
        "Grüße aus 東京",
        "Schön.\n.\nFrom here on, 再見",
        gettext_lazy("Teeläden <shop@example.com>"),
        ["Zoë <to@bücher.example>"],
        cc=["cc@example.com"],
        bcc=["hidden@example.com"],
        reply_to=["help@example.com"],
        headers={"X-Order": "7"},
    )
    sent.attach_alternative("<p>Schön <img src='cid:logo'></p>", "text/html")
    sent.attach("März.pdf", bytes(range(256)), "application/pdf")
    if django.VERSION >= (6, 0):
        logo = MIMEPart()
        logo.set_content(b"\x89PNG\r\n", "image", "png")
    else:
        logo = MIMEImage(b"\x89PNG\r\n", "png")
    logo["Content-ID"] = "<logo>"
    sent.attach(logo)
    assert sent.send() == 1
"""


@pytest.fixture
def smtp(project):
    """Follows the recipe, with this server in place of localhost:25."""
    code = blocks(RECIPE)
    queues, settings = code["shop/queues.py"], code["settings.py"]
    with smtp_server() as server:
        if django.VERSION >= (6, 1):
            settings += f"MAILERS['smtp']['OPTIONS'].update(host='127.0.0.1', port={server.port})"
        else:
            changes = dict(re.findall(r"^\| `(.+)` \| `(.+)` \|$", RECIPE, re.M))
            settings = changes.pop("MAILERS")
            settings += f"\nEMAIL_HOST, EMAIL_PORT = '127.0.0.1', {server.port}"
            queues = queues.replace(*changes.popitem())
        with (project.write(queues).folder / "settings.py").open("a") as file:
            file.write(settings)
        yield server


def test_a_mail_arrives_whole_once_the_server_takes_it(project, smtp):
    project.script(EVERYTHING)
    assert smtp.accepted == []

    smtp.is_busy = True
    project.manage("run_delayqueue_worker", "--burst")
    smtp.is_busy = False
    DelayedMessage.objects.all().reschedule()
    log = project.manage(
        "run_delayqueue_worker", "--burst", env={"PYTHONWARNINGS": "always"}
    ).stderr

    assert "RemovedInDjango" not in log
    (mail,) = smtp.accepted
    assert smtp.refused == [mail]  # with the same Message-ID
    assert mail.sender == "shop@example.com"
    assert mail.recipients == ["to@xn--bcher-kva.example", "cc@example.com", "hidden@example.com"]
    assert b"hidden" not in mail.data
    assert mail.data.count(b"\n") == mail.data.count(b"\r") == mail.data.count(b"\r\n")
    parsed = email.message_from_bytes(mail.data, policy=email.policy.default)
    assert [parsed[name] for name in ("Subject", "From", "To", "Cc", "Reply-To", "X-Order")] == [
        "Grüße aus 東京",
        "Teeläden <shop@example.com>",
        "Zoë <to@xn--bcher-kva.example>",
        "cc@example.com",
        "help@example.com",
        "7",
    ]
    text, html, pdf, logo = [part for part in parsed.walk() if not part.is_multipart()]
    assert text.get_content().splitlines() == ["Schön.", ".", "From here on, 再見"]
    assert html.get_content().strip() == "<p>Schön <img src='cid:logo'></p>"
    assert (pdf.get_filename(), pdf.get_content()) == ("März.pdf", bytes(range(256)))
    assert (logo["Content-ID"], logo.get_content()) == ("<logo>", b"\x89PNG\r\n")


def test_what_is_queued_and_what_is_not(project, smtp):
    project.script(r"""
        import pytest
        from django.core.mail import EmailMessage, send_mail, send_mass_mail
        from django.db import transaction
        from django_delayqueue import InvalidPayload

        to = ["to@example.com"]
        with transaction.atomic():
            send_mail("Rolled back", "", None, to)
            transaction.set_rollback(True)
        with pytest.raises(ValueError, match="Header values"):
            send_mail("Two\nlines", "", None, to)
        with pytest.raises(InvalidPayload):
            EmailMessage(to=to, attachments=[("large.bin", bytes(3_200_000))]).send()

        assert EmailMessage(to=to, attachments=[("fits.bin", bytes(3_000_000))]).send() == 1
        assert send_mass_mail([("To nobody", "", None, []), ("To one", "", None, to)]) == 1
    """)

    assert DelayedMessage.objects.count() == 2
