"""A partitioned queue of DBOS. Run it with `install`, or a polling interval in seconds to work."""

import os
import signal
import sys

from dbos import DBOS, DBOSClient

from tests.benchmarks.handled import note
from tests.benchmarks.producers import group_of

URL = os.environ["DATABASE_URL"].replace("postgres://", "postgresql://")


@DBOS.workflow(name="handle")
def handle(number):
    note(number)


def launch(**options):
    DBOS(config={"name": "benchmark", "system_database_url": URL, "log_level": "WARNING"})
    DBOS.launch()
    DBOS.register_queue("jobs", partition_concurrency=1, on_conflict="always_update", **options)


def offer_each(messages):
    client = DBOSClient(system_database_url=URL)
    for number, at in messages:
        if at:
            raise NotImplementedError("No scenario gives DBOS a delayed message.")
        where = {"queue_name": "jobs", "queue_partition_key": group_of(number)}
        client.enqueue({"workflow_name": "handle", **where}, number)
    client.destroy()


if __name__ == "__main__":
    if sys.argv[1] == "install":
        launch()
        DBOS.destroy()
    else:
        launch(polling_interval_sec=float(sys.argv[1]))
        signal.pause()
