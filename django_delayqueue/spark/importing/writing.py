"""Writing an import's good rows, or a cancel list's keys, through the ordinary writer."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ...campaigns.memory import Terms
from ...campaigns.publishing import WriteCounts
from ...core import clock
from ...db.store import Store
from ..history import kept
from ..writer import ACCEPTED, write_counts
from .checking import CheckedRows, write_csv
from .inputs import look_up


def offer(checked: CheckedRows, queue: str, terms: Terms, connections: int) -> WriteCounts:
    rows = checked.good_rows
    if checked.source.layout.group:
        # One task writes all of a group, in the order of the files.
        shared = rows.repartition(connections, F.coalesce("group", "key"))
        rows = shared.sortWithinPartitions("file", "number")
    else:
        rows = rows.coalesce(connections)
    # A row with no time is due at once. The writer takes that only from a missing column.
    due = F.timestamp_millis(F.coalesce("due_ms", F.lit(checked.now_ms))).alias("scheduled_at")
    times = [due] if checked.has_times else []
    messages = rows.select("key", "payload", *times, "priority", "group")
    return write(messages, queue, terms, can_update=terms.can_update, resend=terms.resend)


def write(rows: DataFrame, queue: str, terms: Terms, **options: bool) -> WriteCounts:
    """The command has warned of all that the writer would refuse, and been told to go on."""
    write_id = uuid.uuid4().hex
    writer = rows.write.format("delayqueue").options(**options, remember=terms.remember)
    if terms.campaign:
        writer = writer.option("campaign", terms.campaign)
    writer.mode("append").save(
        queue=queue, action=terms.action, accept=",".join(ACCEPTED), write_id=write_id
    )
    return write_counts(queue, write_id) or WriteCounts()


# JOINED Finding which keys of a cancel list are in the queue, before anything is cancelled.

MISSED_SHOWN = 10


class Matches:
    def __init__(self, rows: CheckedRows, states: DataFrame) -> None:
        counts = dict[str, int](states.groupBy("state").count().collect())
        self.waiting, self.running, self.not_found = (
            counts.get(state, 0) for state in ("waiting", "running", "not_found")
        )
        self._source = rows.source
        self._missed = states.where(states.state == "not_found").orderBy("file", "number")

    def first_missed(self) -> list[str]:
        rows = self._missed.limit(MISSED_SHOWN).collect() if self.not_found else []
        return [row.key for row in rows]

    def write_missed(self, path: str) -> None:
        rows = self._missed.toLocalIterator()
        lines = ([row.key, self._source.part(row.file), row.number] for row in rows)
        write_csv(path, ["key", "file", "place"], lines)


@contextmanager
def matches(
    rows: CheckedRows, queue: str, *, campaign: str | None, connections: int
) -> Iterator[Matches]:
    keys, find = rows.good_rows.select("file", "number", "key"), partial(_states, campaign=campaign)
    schema = "file int, number long, key string, state string"
    with kept(look_up(keys, queue, connections, find, schema)) as states:
        yield Matches(rows, states)


def _states(store: Store, batch: pa.RecordBatch, *, campaign: str | None) -> pa.RecordBatch:
    keys, now = batch["key"].to_pylist(), clock.now_ms()
    columns = "pKey", "campaign", "lockUuid", "scheduledAt"
    states = {
        key: "running" if token and (lease_end or 0) > now else "waiting"
        for key, its_campaign, token, lease_end in store.table.find(
            columns, "pKey", keys, pKind=store.kind
        )
        if campaign in (None, its_campaign)
    }
    return batch.append_column("state", pa.array([states.get(key, "not_found") for key in keys]))
