"""An error that fails every message is logged as a count, and stored for each."""

import re
import traceback

import pytest

from django_delayqueue import Offer
from django_delayqueue.lifecycle.tracebacks import DEEPEST_REMEMBERED, text_of
from django_delayqueue.models import ArchivedMessage, DelayedMessage

messages = DelayedMessage.objects


def test_each_failure_is_stored_and_signalled_but_repeats_are_logged_as_a_count(project, declare):
    declare("""
        from django_delayqueue import signals

        @Queue("jobs", retry=lambda failures, error: 3600).handler
        def handle(message):
            if message.payload == 150:
                raise KeyError("a rare one")
            if message.payload >= 200:
                raise Fail(f"Order {message.payload} is gone.")
            raise ConnectionError(f"No answer about order {message.payload}.")

        def heard(message, **_):
            note(message)

        signals.message_retried.connect(heard)
        signals.message_failed.connect(heard)
    """)
    messages.offer_batch("jobs", [Offer(number, key=str(number)) for number in range(300)])
    worker = project.worker("--burst")
    assert worker.wait() == 0

    def logged(in_full, counted):
        counts = re.findall(rf"The same error {counted} (\d+) more times", worker.log)
        assert counts
        return worker.log.count(in_full) + sum(map(int, counts))

    assert logged("failed on attempt 1", "failed an attempt") == 200
    assert logged("is a dead letter", "made a dead letter") == 100
    assert "KeyError: 'a rare one'" in worker.log
    assert len(project.records()) == 300
    for row in messages.exclude(pKey="150"):
        assert row.lastError.endswith(f"ConnectionError: No answer about order {row.pKey}.\n")
        assert row.trail[-1]["traceback"] == row.lastError
        assert "queues.py" in row.lastError.splitlines()[1]
    for row in ArchivedMessage.objects.all():
        assert f"Order {row.pKey} is gone." in row.errorSummary


def test_one_exception_object_is_counted_and_wrapped_errors_are_told_apart(project, declare):
    declare("""
        from django_delayqueue.lifecycle import tracebacks

        outage = ConnectionError("The last answer was no.")

        @Queue("jobs", retry=lambda failures, error: 3600).handler
        def handle(message):
            record(deepest=max(map(len, tracebacks._stacks), default=0))
            if message.payload < 60:
                raise outage
            raise ValueError from (KeyError("rare") if message.payload == 89 else OSError())
    """)
    messages.offer_batch("jobs", map(Offer, range(90)))
    worker = project.worker("--burst", "--threads", 1)
    assert worker.wait() == 0

    assert re.search(r"more times .*: ConnectionError: The last answer", worker.log)
    assert re.search(r"^KeyError: 'rare'", worker.log, re.MULTILINE)
    assert max(each["deepest"] for each in project.records()) <= DEEPEST_REMEMBERED


def raised(error, cause=None, during=None):
    try:
        if cause is not None:
            raise error from cause
        try:
            raise during or error
        except BaseException:
            if during is None:
                raise
            raise error  # noqa: B904
    except BaseException as caught:
        return caught


def with_a_note(text):
    error = ValueError(text)
    error.add_note(f"A note on {text}")
    return raised(error)


def in_a_cycle(text):
    one, other = raised(ValueError(text)), raised(KeyError(text))
    one.__cause__, other.__cause__ = other, one
    return one


ERRORS = {
    "never raised": ValueError,
    "plain": lambda text: raised(ValueError(text)),
    "with a note": with_a_note,
    "with a cause": lambda text: raised(ValueError(text), cause=raised(OSError(text))),
    "with a context": lambda text: raised(ValueError(text), during=KeyError(text)),
    "in a cycle": in_a_cycle,
    "of syntax": lambda text: raised(SyntaxError(text, ("file.py", 1, 2, "a b"))),
    "in a group": lambda text: raised(ExceptionGroup(text, [with_a_note(text), in_a_cycle(text)])),
}


@pytest.mark.once
@pytest.mark.parametrize("make", ERRORS.values(), ids=ERRORS)
def test_a_remembered_stack_gives_the_text_that_python_would(make):
    for text in ("first", "second,\non two lines"):
        error = make(text)
        assert text_of(error) == "".join(traceback.format_exception(error))
