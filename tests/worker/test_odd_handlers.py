"""Handlers that meddle with the process, the loop or the connection that they run in."""

import pytest

from django_delayqueue.models import ArchivedMessage, DelayedMessage

messages, archive = DelayedMessage.objects, ArchivedMessage.objects


def test_closing_the_connection_under_exactly_once_is_a_failure(project, declare):
    declare("""
        from django.db import close_old_connections

        @Queue("jobs", delivery="exactly-once", retry=Backoff(2, first=0)).handler
        def handle(message):
            close_old_connections()
    """)
    messages.offer("jobs", 0)

    assert project.worker("--burst").wait() == 0
    dead = archive.failed().get()
    assert (dead.attemptCount, "closed its database connection" in dead.lastError) == (2, True)


@pytest.mark.once
def test_sys_exit_in_a_subtask_is_a_failure_and_the_loop_goes_on(project, declare):
    declare("""
        jobs = Queue("jobs", retry=Backoff(2, first=0))

        async def leave():
            raise SystemExit(2)

        @jobs.handler
        async def handle(message):
            await asyncio.gather(leave())
    """)
    messages.offer("jobs", 0)

    assert project.worker("--burst").wait() == 0
    dead = archive.failed().get()
    assert (dead.failureCount, dead.errorSummary) == (2, "SystemExit: 2")


@pytest.mark.once
def test_a_process_that_a_handler_forks_can_be_terminated(project, declare):
    declare("""
        import multiprocessing

        def wait_for_ever(started):
            started.set()
            gate()

        @Queue("jobs", keep=None).handler
        def handle(message):
            fork = multiprocessing.get_context("fork")
            child = fork.Process(target=wait_for_ever, args=[started := fork.Event()])
            child.start()
            started.wait()
            child.terminate()
            child.join()
            return child.exitcode
    """)
    messages.offer("jobs", 0)

    assert project.worker("--burst").wait() == 0
    assert archive.get().result == -15


@pytest.mark.once
def test_the_timeout_covers_a_receiver_of_the_start(project, declare):
    declare("""
        from django_delayqueue.signals import message_started

        message_started.connect(lambda **details: gate("never opens"), weak=False)
        Queue("jobs", timeout=0.2, retry=Backoff(max_attempts=1)).handler(note)
    """)
    DelayedMessage.objects.offer("jobs", 0)

    assert project.worker("--burst").wait() == 0
    assert "HandlerTimeout" in ArchivedMessage.objects.failed().get().errorSummary
