"""Workflows of DBOS with steps. Run it with `install`, or how many to run at once to work."""

import signal
import sys

from dbos import DBOS, DBOSClient

from tests.benchmarks import five_steps
from tests.benchmarks.producers.dbos import URL

add_one = DBOS.step(name="add_one")(five_steps.add_one)


@DBOS.workflow(name="job")
def job(number):
    five_steps.run_job(number, lambda name, value: add_one(value))


def launch(threads):
    config = {"name": "benchmark", "system_database_url": URL, "log_level": "WARNING"}
    DBOS(config=config)
    DBOS.launch()
    DBOS.register_queue(
        "jobs", worker_concurrency=threads, polling_interval_sec=0.01, on_conflict="always_update"
    )


def offer_each(messages):
    client = DBOSClient(system_database_url=URL)
    for number, at in messages:
        if at:
            raise NotImplementedError("No scenario gives DBOS a delayed message.")
        client.enqueue({"workflow_name": "job", "queue_name": "jobs"}, number)
    client.destroy()


if __name__ == "__main__":
    if sys.argv[1] == "install":
        launch(1)
        DBOS.destroy()
    else:
        launch(int(sys.argv[1]))
        signal.pause()
