from django_q.brokers import get_broker
from django_q.tasks import async_task


def offer_each(messages):
    broker = get_broker()
    for number, at in messages:
        if at:
            raise NotImplementedError("django-q2 looks at its schedules only twice a minute.")
        async_task("tests.benchmarks.handled.note", number, broker=broker)
