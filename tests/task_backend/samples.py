"""Tasks for the tests that run them with `drain`."""

import asyncio

from django.contrib.auth.models import Group

from django_delayqueue import Backoff, Retry
from django_delayqueue.task_backend import child, task_options
from tests.task_backend.framework import default_task_backend, task

calls = []


@task_options()
@task
def add(a, b=0):
    calls.append(a)
    return a + b


@task
def echo(value):
    """A plain Task, since it was declared under the default ImmediateBackend."""
    return value


@task_options()
@task
async def acreate(name):
    return (await Group.objects.acreate(name=name)).name


@task_options(timeout=0.05)
@task
async def hang():
    await asyncio.Event().wait()


@task_options()
@task
def create_and_fail(name):
    Group.objects.create(name=f"{name}{Group.objects.count()}")
    raise KeyError(name)


@task_options(retry=lambda failures, error: 10)
@task(takes_context=True)
def third_time_lucky(context):
    calls.append((context.attempt, len(context.task_result.errors), context.task_result.id))
    if context.attempt < 3:
        raise ConnectionError(f"attempt {context.attempt}")
    return "lucky"


@task_options(retry=Backoff())
@task
def unstorable(which):
    calls.append(which)
    return {"object": object(), "nan": float("nan"), "keys": {1: 2}}[which]


@task_options()
@task(takes_context=True)
def look_at_itself(context):
    context.message.progress(1, 4)
    result = default_task_backend.get_result(context.task_result.id)
    return [result.status, result.attempts, default_task_backend.get_progress(result.id)]


@task(takes_context=True)
def not_yet(context):
    if context.attempt == 1:
        raise Retry(60)
    return context.attempt


@task_options()
@task
def doubled(times):
    value = 0
    for _ in range(times):
        value = [value, value]
    return value


def step(name, fails):
    calls.append(name)
    if fails:
        raise KeyError(name)
    return name


def first_letter(name, fails=False):
    return name[0]


@task_options(group=first_letter)
@task
def plain_step(name, fails=False):
    """The name "a1" is in the group "a"."""
    return step(name, fails)


@task_options(group=first_letter)
@task
def other_step(name, fails=False):
    return step(name, fails)


@task_options(group=first_letter)
@task
async def async_step(name, fails=False):
    return step(name, fails)


@task_options(group=first_letter, delivery="exactly-once")
@task
def atomic_step(name, fails=False):
    return step(name, fails)


def not_a_task():
    calls.append("not a task")


@task_options()
@task(takes_context=True)
def total_of_squares(context):
    count = context.message.receive_event("count")
    return sum(context.message.gather("squares", [child(square, n=n) for n in range(count)]))


@task_options()
@task(takes_context=True)
def divide_or_give_up(context):
    event, divisor = context.message.receive_any(["divide", "stop"])
    try:
        return context.message.using(retry=Backoff(3)).step(event, divmod, 6, divisor)
    except ZeroDivisionError:
        return "gave up"


@task_options()
@task
async def square(n):
    return n * n


@task_options(group=lambda: "declared", retry=lambda failures, error: 1)
@task
def with_lambdas():
    return "done"


@task_options(key="k")
@task(takes_context=True)
def count_down(context, n):
    Group.objects.create(name=str(n))
    if n:
        context.task_result.task.enqueue(n - 1)
    return n


@task_options(group=first_letter)
@task
def call_busy_api(name):
    calls.append(name)
    if len(calls) == 1:
        raise Retry(60, pause="group")
