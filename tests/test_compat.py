"""Each test fails if Django or asgiref changes a private name that `_compat` relies on."""

import asyncio
import threading
from contextlib import suppress

import pytest
from asgiref.sync import sync_to_async
from django.db import connection, transaction

from django_delayqueue import _compat

pytestmark = pytest.mark.only_on("sqlite")


@pytest.mark.django_db
def test_a_test_cases_blocks_are_told_from_the_projects_own():
    with transaction.atomic():
        *outer, inner = _compat.blocks_from_testcase(connection)

    assert set(outer) == {True}
    assert inner is False


@pytest.mark.django_db
def test_a_durable_block_is_allowed_in_one_that_passes_for_a_test_cases():
    with _compat.testcase_atomic("default"), transaction.atomic(durable=True):
        assert _compat.blocks_from_testcase(connection)[-2:] == [True, False]


@pytest.mark.django_db
def test_commit_callbacks_are_those_that_were_not_rolled_back():
    transaction.on_commit(list)
    with suppress(KeyError), transaction.atomic():
        transaction.on_commit(set)
        raise KeyError
    transaction.on_commit(dict, robust=True)

    assert _compat.commit_callbacks(connection) == [list, dict]
    assert _compat.pop_commit_callback(connection, 1) == (dict, True)
    assert _compat.pop_commit_callback(connection, 0) == (list, False)
    assert _compat.commit_callbacks(connection) == []


def test_a_timeout_shows_whether_it_interrupted_a_sync_call():
    async def timeout_of(function):
        release, loop = threading.Event(), asyncio.get_running_loop()
        with pytest.raises(TimeoutError) as caught:  # noqa: PT012
            async with asyncio.timeout(0):
                loop.call_later(0.05, release.set)  # asgiref may wait for the call to end
                await function(release)
        release.set()
        return caught.value

    in_sync_call = asyncio.run(timeout_of(sync_to_async(threading.Event.wait)))
    in_coroutine = asyncio.run(timeout_of(lambda _: asyncio.Event().wait()))

    assert _compat.was_awaiting_sync_call(in_sync_call)
    assert not _compat.was_awaiting_sync_call(in_coroutine)
