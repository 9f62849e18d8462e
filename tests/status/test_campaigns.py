import json
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from django_delayqueue import Queue
from tests.testapp.models import GroupedMessage, OwnMessage

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("time_stands_still")]


def run(*arguments):
    call_command("delayqueue", "campaign", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


def counts(name):
    return {
        state: n for state, n in json.loads(run(name, "--json")).items() if type(n) is int and n
    }


@pytest.fixture
def mail():
    """`spring` has a running message and two scheduled ones, in two tables."""
    mail, texts = Queue("mail"), Queue("texts", model=GroupedMessage)
    Queue("plain", model=OwnMessage).offer(1)
    mail.offer(1, key="running")
    for queue, key in [(mail, "a"), (mail, "autumn"), (texts, "b")]:
        queue.offer(1, key=key, delay=3600)
        queue.messages.update(campaign="spring")
    mail.messages.filter(pKey="autumn").update(campaign="autumn\x1b[2J")
    assert mail.poll()
    return mail


def test_the_list_has_a_line_for_each_campaign(mail):
    heading, autumn, spring = map(str.split, run().splitlines())
    assert dict(zip(heading, spring, strict=False)).items() >= {
        ("campaign", "spring"),
        ("scheduled", "2"),
        ("running", "1"),
    }
    assert "\x1b" not in autumn[0]
    assert json.loads(run("--json"))["campaigns"][1]["queues"] == ["mail", "texts"]
    assert run("spring").startswith("spring: 3 messages in mail, texts.")


def test_actions_span_tables_and_leave_the_running(mail):
    assert run("spring", "hold").startswith("spring: held 2 messages. Left 1 running message,")
    assert counts("spring") == {"held": 2, "running": 1}
    assert run("spring", "unhold") == "spring: unheld 2 messages.\n"
    assert counts("spring") == {"scheduled": 2, "running": 1}
    done = json.loads(run("spring", "cancel", "--json"))
    assert done == {"name": "spring", "action": "cancel", "changed": 2, "running": 1}
    assert counts("spring") == {"cancelled": 2, "running": 1}
    assert mail.messages.scheduled().get().pKey == "autumn"


def test_an_unknown_name_changes_nothing(mail):
    with pytest.raises(CommandError, match="Did you mean 'spring'"):
        run("Spring", "cancel")
    assert counts("spring") == {"scheduled": 2, "running": 1}


def test_a_plain_offer_takes_its_key_out_of_the_campaign(mail):
    mail.offer(2, key="a", delay=60)
    assert counts("spring") == {"scheduled": 1, "running": 1}
