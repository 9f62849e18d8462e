"""For any backend of django.tasks."""

from django.tasks import task

from tests.benchmarks import work


@task
def handle(number):
    work.handle(number)


def offer_each(messages):
    for number, at in messages:
        (handle.using(run_after=at) if at else handle).enqueue(number)


if hasattr(handle.get_backend(), "enqueue_all"):

    def offer_batches(batches):
        for numbers in batches:
            handle.get_backend().enqueue_all([(handle, (number,), {}) for number in numbers])
