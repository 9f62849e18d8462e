"""Celery on Redis, at its defaults. Its worker is started with `-A` and this module."""

from celery import Celery
from django.conf import settings

from tests.benchmarks import work
from tests.benchmarks.handled import spin

app = Celery("benchmark", broker=settings.BROKER)
app.conf.update(getattr(settings, "MORE_FOR_CELERY", {}))


@app.task(name="handle")
def handle(number):
    work.handle(number)
    spin(settings.LOOPS)


def offer_each(messages):
    for number, at in messages:
        handle.apply_async([number], eta=at)
