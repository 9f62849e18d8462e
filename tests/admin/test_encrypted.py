"""The admin opens an encrypted queue's messages, and stores nothing of them in clear."""

import pytest

from django_delayqueue import Queue
from tests.admin.pages import MESSAGES, keys, notices, page_of, submit, text
from tests.encryption.conftest import SECRET, columns_with


@pytest.fixture
def resets(db, clock):
    queue = Queue("resets", encrypted=True)
    queue.offer({"link": SECRET}, key="user/1")
    queue.poll().fail(ValueError(f"{SECRET} " * 200))
    return queue


def test_a_message_is_listed_shown_and_downloaded_in_clear(boss, staff, resets):
    assert f"ValueError: {SECRET}" in text(boss.get(MESSAGES))
    for page in ("change", "payload"):
        assert SECRET in boss.get(page_of(resets.read("user/1"), page)).text
    listed = text(staff("view_delayedmessage").get(MESSAGES))
    assert ("ValueError" in listed, SECRET in listed) == (True, False)


def test_what_is_added_or_edited_is_encrypted(boss, resets):
    submit(boss.get(page_of(resets.read("user/1"), "edit")), payload=f'["{SECRET}"]')
    submit(boss.get(f"{MESSAGES}add/"), queue="resets", key="user/2", payload=f'"{SECRET}"')
    payloads = [resets.read(key).decoded_payload for key in ("user/1", "user/2")]
    assert (payloads, columns_with()) == ([[SECRET], SECRET], set())


def test_a_search_says_what_it_could_not_read(boss, resets, queue):
    queue.offer({"link": "x"}, key="user/1")
    refused = boss.get(MESSAGES, {"q": "link=x", "queue": "resets"})
    assert "is encrypted" in notices(refused)[0]
    both = boss.get(MESSAGES, {"q": "key:user/1 link=x"})
    assert (keys(both), "were not searched: resets." in text(both)) == (["user/1"], True)
    assert keys(boss.get(MESSAGES, {"q": "error:delayqueue"})) == []
