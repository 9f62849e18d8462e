"""FAULT_RUN=long makes it long, and FAULT_SEED picks other faults. See docs/deployment.md."""

import os

import pytest

from tests.faults.audit import Audit
from tests.faults.storm import QUEUES, Storm

SEED = int(os.environ.get("FAULT_SEED", "1"))
LONG = {"postgresql": 100_000, "mariadb": 100_000, "mysql": 30_000, "sqlite": 20_000}
MESSAGES_FOR_A_LONG_FAULT = 1500

WITHOUT_THE_FENCE = """
from django_delayqueue.dialects.base.sql import SqlWriter
SqlWriter.fenced = lambda self, kind, refs: self.address(kind, refs)
"""
WITHOUT_THE_TRANSACTION = """
from django_delayqueue.execution.exactly_once import ExactlyOnce, Executor
ExactlyOnce._handle = Executor._handle
"""


def weather(storm, database, faults):
    messages = 2000
    if {"short": False, "long": True}[os.environ.get("FAULT_RUN", "short")]:
        messages = LONG[database]
        faults *= messages // MESSAGES_FOR_A_LONG_FAULT // len(faults)
    storm.run(messages, faults)
    audit = Audit.of(storm.project)
    print(f"{database}, seed {SEED}: {dict(storm.inflicted)}\n{audit.figures()}")
    print(f"longest recovery: {storm.longest_recovery} s")
    assert len(audit.committed) >= messages
    assert audit.violations(storm.most_lost()) == {}


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_guarantees_hold_on_a_server(database, server, make_project):
    project = make_project(server.url).write(QUEUES).migrate()
    faults = ["kill", "freeze", "cut", "crash", "vanish", "silence", "read_only", "lock"]
    weather(Storm(project, SEED, server), database, faults)


@pytest.mark.only_on("sqlite")
def test_guarantees_hold_on_sqlite(database, advised, make_project, tmp_path):
    project = make_project(f"sqlite:///{tmp_path}/db.sqlite3").write(QUEUES, database=advised)
    weather(Storm(project.migrate(), SEED), database, ["kill", "freeze", "kill", "lock"])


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
