"""An idle worker with 100 queues, on PostgreSQL.

The worker's processor time over 15 seconds, and every statement that the server logs for it in
that time, BEGIN and COMMIT included. That time begins 12 seconds after its last message.
"""

import re
import time

from tests.benchmarks.contenders import OURS, jobs_queue
from tests.benchmarks.results import Figures, Target

MORE_QUEUES = """
for number in range(99):
    Queue(f"idle-{number}").handler(handle)
"""
IDLE = OURS.but("100 queues", queues=jobs_queue() + MORE_QUEUES)
# The worker handles one message first, and stores its metrics with its next heartbeat.
SETTLING = 12


def processor_seconds(process):
    import psutil

    family = map(psutil.Process, [process.pid, *process.descendants()])
    return sum(times.user + times.system for times in (each.cpu_times() for each in family))


def watch_idle_worker(bench, trial):
    seconds = bench.size(15, least=2)
    server = bench.server("postgresql")

    def statements():
        return len(re.findall(r"LOG:  (statement|execute)", server.process.log))

    trial.query("ALTER ROLE CURRENT_USER SET log_statement = 'all'")
    trial.handled.clear()
    worker = trial.start_idle_worker()
    time.sleep(SETTLING)
    before = processor_seconds(worker), statements()
    assert before[1], "The server logs no statements."
    time.sleep(seconds)
    percent = 100 * (processor_seconds(worker) - before[0]) / seconds
    per_second = (statements() - before[1]) / seconds
    assert worker.running, worker.log
    worker.kill_all()
    return {"percent": percent, "statements": per_second}


def run(bench):
    with bench.trial(IDLE) as trial:
        percent, per_second = watch_idle_worker(bench, trial).values()
    yield Figures("Processor", "% of a core", {IDLE.name: [percent]})
    yield Figures("Statements", "a second", {IDLE.name: [per_second]})
    yield Target("Percent of a core", percent, at_most=1)
    yield Target("Statements a second", per_second, at_most=2)
