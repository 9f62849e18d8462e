"""FAULT_RUN=long makes it long, and FAULT_SEED picks another run. See docs/fault-run.md."""

import json
import os
import random
from operator import itemgetter

import pytest

from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.faults import misbehaving_plan
from tests.faults.audit import Audit
from tests.faults.group_audit import GroupAudit
from tests.faults.group_plan import JOURNAL_FILE, STARTS_A_SECOND, numbers_of, queue_of
from tests.faults.key_audit import KeyAudit
from tests.faults.misbehaving_plan import MAX_MEMORY, MisbehaviourAudit
from tests.faults.plan import KEY_JOURNAL_FILE, SEED
from tests.faults.storm import PATIENCE, QUEUES, WORKER_BUGS, Storm
from tests.faults.workflow_audit import WorkflowAudit
from tests.support.processes import live_processes
from tests.support.waiting import wait_until
from tests.testapp.models import Effect

LONG = {"postgresql": 24_000, "mariadb": 24_000, "mysql": 12_000, "sqlite": 12_000}
MESSAGES_FOR_A_LONG_FAULT = 1500

WITHOUT_THE_FENCE = """
from django_delayqueue.db.base.sql import SqlWriter
SqlWriter.fenced = lambda self, kind, refs: self.address(kind, refs)
"""
WITHOUT_THE_TRANSACTION = """
from django_delayqueue.worker.exactly_once import ExactlyOnce, Executor
ExactlyOnce._handle = Executor._handle
"""
WITHOUT_THE_OPTIONS = """
from tests.faults.group_plan import GROUPS
GROUPS.update({name: {} for name in GROUPS if not name.startswith("debounced")})
"""
WITHOUT_THE_UNBLOCKING = """
from django_delayqueue.groups import line
line.advance = line.advance_on_commit = lambda store, groups: None
"""
WITH_CARELESS_STEPS = """
from django_delayqueue.steps import calls, children, cleanup, records

def step_that_always_runs(lease, name, function, args, kwargs, retry):
    value = function(*args, **kwargs)
    return step(lease, name, lambda: value, (), {})

step, calls.step = calls.step, step_that_always_runs
results, children._results = children._results, lambda *given: results(*given)[::-1]
records.Record.has_event = False
cleanup.discard = lambda store, workflows, finish: None
calls.FAILURES = ()
"""


@pytest.fixture(autouse=True)
def print_the_seed():
    print(f"FAULT_SEED={SEED}")


def weather(storm, database, faults):
    messages = 2000
    if {"short": False, "long": True}[os.environ.get("FAULT_RUN", "short")]:
        messages = LONG[database]
        faults *= messages // MESSAGES_FOR_A_LONG_FAULT // len(faults)
    storm.run(messages, faults)
    audit, of_groups = Audit.of(storm.project), GroupAudit(storm.project)
    print(f"{database}, seed {SEED}: {dict(storm.inflicted)}\n{audit.figures()}")
    print(f"groups: {of_groups.figures()}")
    of_workflows = WorkflowAudit(storm.project)
    print(f"workflows: {of_workflows.figures()}")
    of_keys = KeyAudit(storm.project)
    print(f"keys: {of_keys.figures()}")
    print(f"longest recovery: {storm.longest_recovery} s")
    assert len(audit.committed) >= messages
    assert audit.violations(storm.most_lost()) == {}
    assert of_groups.steerings
    assert of_groups.violations() == {}
    assert of_keys.runs
    assert of_keys.violations() == {}
    assert of_workflows.owed
    assert of_workflows.violations() == {}


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_guarantees_hold_on_a_server(database, server, make_project):
    project = make_project(server.url).write(QUEUES).migrate()
    faults = ["kill", "freeze", "cut", "crash", "vanish", "silence", "read_only", "lock"]
    weather(Storm(project, SEED, server, workflows=True), database, faults)


@pytest.mark.only_on("sqlite")
def test_guarantees_hold_on_sqlite(database, advised, make_project, tmp_path):
    project = make_project(f"sqlite:///{tmp_path}/db.sqlite3").write(QUEUES, database=advised)
    storm = Storm(project.migrate(), SEED, workflows=True)
    weather(storm, database, ["kill", "freeze", "kill", "lock"])


@pytest.mark.once
def test_guarantees_hold_beside_misbehaving_handlers(database, project, advised):
    """With no other fault, since a kill or an outage may rightly repeat a healthy handler."""
    rounds = {"short": 1, "long": 8}[os.environ.get("FAULT_RUN", "short")]
    project.write("import tests.faults.misbehaving_workload", database=advised)
    flags = ["--threads", 6, "--isolated", 2, "--max-memory", MAX_MEMORY, "--grace", 0]
    workers = [project.worker(*flags) for _ in range(2)]
    for worker in workers:
        worker.wait_until_started()
    offered = list(misbehaving_plan.messages(random.Random(SEED), rounds))
    for queue, key, how, delay in offered:
        group = "group" if "grouped" in queue else None
        DelayedMessage.objects.offer(queue, how, key=key, delay=delay, group=group)

    wait_until(lambda: ArchivedMessage.objects.count() == len(offered), PATIENCE * rounds)
    family = [pid for worker in workers for pid in worker.descendants()]
    assert [worker.stop() for worker in workers] == [0, 0]

    audit, log = MisbehaviourAudit(project, offered), "".join(each.log for each in workers)
    print(f"{database}, seed {SEED}: {audit.figures()}, {log.count('be replaced:')} replaced")
    assert audit.violations() == {}
    assert not [bug for bug in WORKER_BUGS if bug in log]
    assert log.count(f"--max-memory is {MAX_MEMORY}") >= 1
    assert not set(family) & live_processes().keys()


@pytest.mark.parametrize(
    ("sabotage", "violation"),
    [
        pytest.param(WITHOUT_THE_FENCE, "lost", id="fence"),
        pytest.param(
            WITHOUT_THE_TRANSACTION,
            "exactly-once effect repeated",
            id="transaction",
            marks=pytest.mark.once,
        ),
    ],
)
def test_the_run_fails_without_the(project, sabotage, violation):
    storm = Storm(project.write(sabotage + QUEUES), SEED)
    storm.run(1000, ["freeze"])
    assert violation in Audit.of(project).violations(storm.most_lost())


@pytest.mark.once
@pytest.mark.parametrize(
    ("second", "violations"),
    [
        ({"version": 2, "at": 300}, set()),
        ({"version": 2, "at": 100}, {"two runs of a key at once"}),
        ({"version": 0, "at": 300}, {"an older version ran later", "the last version never ran"}),
    ],
)
def test_the_audit_finds_runs_of_a_key_that_overlap_or_go_back(project, second, violations):
    """From a written journal, since on a busy machine a lapsed lease may excuse every overlap."""
    entries = [
        {"event": "start", "run": "a", "version": 1, "at": 0},
        {"event": "offered", "version": 2, "at": 50},
        {"event": "start", "run": "b", **second},
        {"event": "end", "run": "a", "version": 1, "at": 200},
    ]
    lines = [json.dumps({"queue": "keys", "due_at": 0, **entry}) + "\n" for entry in entries]
    project.add_file(KEY_JOURNAL_FILE, "".join(lines))
    assert KeyAudit(project).violations().keys() == violations


@pytest.mark.once
def test_the_run_fails_without_the_promises_of_groups(project):
    Storm(project.write(WITHOUT_THE_OPTIONS + QUEUES), SEED).run(400, ["kill"])
    assert "started before an earlier one had succeeded" in GroupAudit(project).violations()


@pytest.mark.once
@pytest.mark.parametrize(
    ("mistake", "violations"),
    [
        ({}, set()),
        ({"starts": {7: -1}}, {"started before an earlier one had succeeded"}),
        ({"effects": {8: -1}}, {"exactly-once effects out of order"}),
        ({"starts": {10: 3.1, 17: 3.2}}, {"too many at once"}),
        ({"offers": {19: 30}}, {"edit with no run after it"}),
    ],
)
def test_the_audit_finds_each_broken_promise_of_groups(project, mistake, violations):
    """From a written journal, since whether a real run breaks each one is up to the scheduler.

    Message n starts at second n and takes half a second, unless the mistake gives another time.
    """
    entries, numbers = [], numbers_of(0)
    for n in numbers:
        offered = 1000 * mistake.get("offers", {}).get(n, -2)
        at = 1000 * mistake.get("starts", {}).get(n, n)
        entries += [
            {"event": "committing", "numbers": [n], "at": offered},
            {"event": "start", "run": n, "numbers": [n], "claimed_at": at, "at": at},
            {"event": "end", "run": n, "succeeded": True, "at": at + 500},
        ]
    entries.sort(key=itemgetter("at"))
    project.add_file(JOURNAL_FILE, "".join(json.dumps(entry) + "\n" for entry in entries))
    Effect.objects.create(key="group-batch 0")
    for n in sorted(numbers, key=lambda n: mistake.get("effects", {}).get(n, n)):
        Effect.objects.create(key=f"group-effect {n}")

    assert GroupAudit(project).violations().keys() == violations


@pytest.mark.once
@pytest.mark.parametrize("extra", [0, 1])
def test_the_audit_finds_one_start_beyond_a_groups_rate(project, extra):
    """From a written journal, since a busy machine may stay under the rate with no limit at all."""
    numbers = [n for n in range(50) if queue_of(n) == "paced"][: STARTS_A_SECOND + extra]
    starts = [
        {"event": "start", "run": n, "numbers": [n], "claimed_at": 1, "at": n} for n in numbers
    ]
    project.add_file(JOURNAL_FILE, "".join(json.dumps(start) + "\n" for start in starts))
    assert ("too many in a second" in GroupAudit(project).violations()) == bool(extra)


@pytest.mark.once
@pytest.mark.parametrize(("most", "beyond"), [(0, [3, 10]), (1, [10]), (2, None)])
def test_the_audit_finds_a_start_past_a_pause_or_an_override(project, most, beyond):
    entries = [{"event": "steered", "group": "narrow/0", "most": most, "at": 0}] + [
        {"event": "start", "run": n, "numbers": [n], "claimed_at": n, "at": n} for n in (3, 10)
    ]
    project.add_file(JOURNAL_FILE, "".join(json.dumps(entry) + "\n" for entry in entries))
    assert GroupAudit(project).violations().get("past a pause or an override") == beyond


@pytest.mark.once
def test_the_run_fails_without_the_unblocking(project):
    with pytest.raises(AssertionError, match="Stranded"):
        Storm(project.write(WITHOUT_THE_UNBLOCKING + QUEUES), SEED).run(200, ["kill"])


@pytest.mark.once
def test_the_run_fails_without_the_promises_of_workflows(project):
    Storm(project.write(WITH_CARELESS_STEPS + QUEUES), SEED, workflows=True).run(400, ["kill"])
    assert WorkflowAudit(project).violations().keys() >= {
        "recorded step ran again",
        "exactly-once effect repeated",
        "wrong results of children",
        "event taken twice",
        "replay took another branch",
        "step left behind",
        "gather left behind",
    }
