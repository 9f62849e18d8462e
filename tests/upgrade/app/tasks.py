import os

from django_delayqueue.task_backend import schedule, task_options
from tests.task_backend.framework import task


@task
def divide(a, b):
    return a / b


@task
async def greet(name):
    return f"Hello, {name}"


@task_options(delivery="exactly-once")
@task
def double(number):
    return 2 * number


schedule(divide, cron=f"0 {os.environ['QUIET_HOUR']} * * *", args=[1, 2])
