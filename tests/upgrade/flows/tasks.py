from django_delayqueue.task_backend import child
from tests.task_backend.framework import task


@task
def negate(amount):
    return -amount


@task(takes_context=True)
def add_up(context, amounts):
    parts = context.message.gather("parts", [child(negate, amount) for amount in amounts])
    return sum(parts) if context.message.receive_event("go") else 0
