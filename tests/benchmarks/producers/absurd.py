"""Tasks of Absurd with steps. Run it with `install`, or a number of threads to work."""

import os
import sys
from threading import Thread

import psycopg
from absurd_sdk import Absurd

from tests.benchmarks.five_steps import add_one, run_job

URL = os.environ["DATABASE_URL"]
BATCH = 10


def job(number, context):
    run_job(number, lambda name, value: context.step(name, lambda: add_one(value)))


def client():
    absurd = Absurd(URL, queue_name="jobs")
    absurd.register_task("job")(job)
    return absurd


def install():
    from absurdctl import BUNDLED_SCHEMA_SQL  # What `absurdctl init` runs, with no need of psql.

    with psycopg.connect(URL) as connection:
        connection.execute(BUNDLED_SCHEMA_SQL)
    client().create_queue()


def offer_each(messages):
    absurd = client()
    for number, at in messages:
        if at:
            raise NotImplementedError("No scenario gives Absurd a delayed message.")
        absurd.spawn("job", number)
    absurd.close()


def work():
    client().start_worker(batch_size=BATCH, poll_interval=0.01)


if __name__ == "__main__":
    if sys.argv[1] == "install":
        install()
    else:
        # With `concurrency`, all threads would take turns on one connection.
        for _ in range(int(sys.argv[1])):
            Thread(target=work).start()
