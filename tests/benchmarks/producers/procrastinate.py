from procrastinate.contrib.django import app

from tests.benchmarks.handled import note


@app.task
async def handle(number):
    note(number)


def offer_each(messages):
    for number, at in messages:
        handle.configure(schedule_at=at).defer(number=number)


def offer_batches(batches):
    for numbers in batches:
        handle.batch_defer(*({"number": number} for number in numbers))
