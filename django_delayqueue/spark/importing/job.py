"""An import or a cancel from start to end: check every row, warn, and then write."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ... import db
from ...campaigns.memory import SHARED_MEMORY_DAYS, Terms
from ...campaigns.publishing import WriteCounts
from ...core import clock, registry
from ...db.store import Store
from ..files import storage
from ..files.layout import Layout
from ..options import PipelineError
from ..project import Project
from ..sessions import kept, look_up
from ..writer import ACCEPTED, undeclared, write_counts
from .checker import Checker
from .checking import CheckedRows, checked
from .inputs import Files, Input, Table
from .preview import Preview, preview

MISSED_SHOWN = 10


class Console(Protocol):
    """What a job needs from the command that runs it."""

    def session(self) -> SparkSession: ...

    def progress(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def require_accepted(self, warnings: Mapping[str, str], nothing_done: str) -> None:
        """Raise, unless each of the warnings is accepted."""


class Imported(NamedTuple):
    """What an import did, or in a dry run would do."""

    figures: dict[str, Any]
    """The fields of its `Preview`, with the counts as they turned out."""
    repeated: int
    rejected: int


class Cancelled(NamedTuple):
    """What a cancel did, or in a dry run would do."""

    cancelled: int
    running: int
    not_found: int
    missed: list[str]
    """The first few of the keys that were not found."""
    remembered: int
    repeated: int
    refused: int
    warnings: list[str]


@dataclass
class Job:
    """Reads files, or else a table, and offers or cancels their rows with the ordinary writer."""

    console: Console
    queue: str
    campaign: str | None
    paths: Sequence[str]
    table: str | None
    layout: Layout
    rejects: str | None
    most_connections: int
    is_dry: bool

    def offer(
        self,
        show: Callable[[Preview, Layout], None],
        *,
        can_update: bool,
        resend: bool,
        skip_finished: bool,
    ) -> Imported:
        """Preview the rows, `show` the preview, and offer the good ones."""
        terms = Terms("offer", self.campaign, can_update, remember=True, resend=resend)
        with self._checked("Nothing was imported.") as (rows, checker):
            self.console.progress("Comparing with the queue")
            found = preview(rows, checker, terms, self._connections)
            show(found, checker.layout)
            before = found.finished + found.failed + found.cancelled + found.running
            if before and not (self.campaign or skip_finished):
                found.warnings["finished"] = (
                    f"{before:,} of the keys came in an import of the last {SHARED_MEMORY_DAYS} "
                    "days, and have run, failed or been cancelled. They would be skipped."
                )
            figures = asdict(found) | {"warnings": self._go_on(rows, found.warnings)}
            if rows.good and not self.is_dry:
                self.console.progress(f"Offering {rows.good:,} row{'s' * (rows.good != 1)}")
                messages = self._messages(rows)
                done = self._write(messages, terms, can_update=can_update, resend=resend)
                figures |= _as_it_turned_out(found, done)
        return Imported(figures, rows.repeated, rows.bad)

    def cancel(self, *, once: bool, missed: str | None) -> Cancelled:
        """Cancel the rows' keys, and list those that are not in the queue in the file `missed`."""
        with self._checked("Nothing was cancelled.", missed, keys_only=True) as (rows, _):
            warnings = self._go_on(rows, rows.warnings())
            self.console.progress(f"Looking for {rows.good:,} key{'s' * (rows.good != 1)}")
            waiting, running, not_found, first_missed = self._look_for(rows, missed)
            cancelled = waiting + (0 if once else running)
            if rows.good and not self.is_dry:
                keys = rows.good_rows.select("key").coalesce(self._connections)
                terms = Terms("cancel", self.campaign, remember=not once)
                cancelled = self._write(keys, terms).cancelled
        return Cancelled(
            cancelled=cancelled,
            # One that was waiting a moment ago, and was not cancelled, has started since.
            running=running + max(waiting - cancelled, 0),
            not_found=not_found,
            missed=first_missed,
            remembered=0 if once else rows.good,
            repeated=rows.repeated,
            refused=rows.bad,
            warnings=warnings,
        )

    @cached_property
    def _connections(self) -> int:
        is_single = db.server(Store.of(self.queue).connection).single_writer
        return 1 if is_single else self.most_connections

    @contextmanager
    def _checked(
        self, nothing_done: str, missed: str | None = None, *, keys_only: bool = False
    ) -> Iterator[tuple[CheckedRows, Checker]]:
        """Check every row. Spark is slow to start, so first refuse all that can be without it."""
        project, spark = Project.capture(), None
        Store.of(project.require_plain(self.queue)).require_keys()
        source: Input
        if self.table is None:
            source = Files(self.paths, self.layout)
        else:
            spark = self.console.session()
            source = Table(spark, self.table, self.layout, keys_only=keys_only)
        _require_not_input("--rejects", self.rejects, source)
        _require_not_input("--missed", missed, source)
        self.console.progress(f"Reading {source}")
        spark = spark or self.console.session()
        checker = Checker(project, self.queue, source.layout, clock.now_ms(), keys_only)
        self.console.progress("Checking every row")
        with checked(spark, source, checker, nothing_done) as rows:
            yield rows, checker

    def _go_on(self, rows: CheckedRows, found: Mapping[str, str]) -> list[str]:
        """Show and return the warnings. Raise for a bad row or a warning that nobody accepts."""
        warnings = dict(found)
        if self.queue not in registry.declared:
            warnings["undeclared-queue"] = undeclared(self.queue, registry.declared)
        for text in warnings.values():
            self.console.warn(text)
        rows.refuse_or_reject(self.rejects)
        self.console.require_accepted(warnings, rows.nothing_done)
        return list(warnings.values())

    def _messages(self, checked: CheckedRows) -> DataFrame:
        """Return the good rows with the writer's columns, in a partition for each connection."""
        rows = checked.good_rows
        if self.layout.group:
            # One task writes all of a group, in the order of the files.
            shared = rows.repartition(self._connections, F.coalesce("group", "key"))
            rows = shared.sortWithinPartitions("file", "number")
        else:
            rows = rows.coalesce(self._connections)
        # A row with no time is due at once. The writer takes that only from a missing column.
        due = F.timestamp_millis(F.coalesce("due_ms", F.lit(checked.now_ms))).alias("scheduled_at")
        times = [due] if checked.has_times else []
        return rows.select("key", "payload", *times, "priority", "group")

    def _look_for(self, rows: CheckedRows, missed: str | None) -> tuple[int, int, int, list[str]]:
        """Count the keys that are waiting, running and not found, and list some of the last."""
        keys = rows.good_rows.select("file", "number", "key")
        find = partial(_states, campaign=self.campaign)
        schema = "file int, number long, key string, state string"
        with kept(look_up(keys, self.queue, self._connections, find, schema)) as states:
            counts = Counter(dict[str, int](states.groupBy("state").count().collect()))
            absent = states.where(states.state == "not_found").orderBy("file", "number")
            first = absent.limit(MISSED_SHOWN).collect() if counts["not_found"] else []
            if missed:
                lines = (
                    [r.key, rows.source.part(r.file), r.number] for r in absent.toLocalIterator()
                )
                storage.write_csv(missed, ["key", "file", "place"], lines)
        return counts["waiting"], counts["running"], counts["not_found"], [row.key for row in first]

    def _write(self, rows: DataFrame, terms: Terms, **options: bool) -> WriteCounts:
        """Write the rows, accepting all that the writer would refuse: `_go_on` has warned of it."""
        write_id = uuid.uuid4().hex
        writer = rows.write.format("delayqueue").options(**options, remember=terms.remember)
        if terms.campaign:
            writer = writer.option("campaign", terms.campaign)
        writer.mode("append").save(
            queue=self.queue, action=terms.action, accept=",".join(ACCEPTED), write_id=write_id
        )
        return write_counts(self.queue, write_id) or WriteCounts()


def _as_it_turned_out(foreseen: Preview, done: WriteCounts) -> dict[str, int]:
    """Return the real counts, since workers have gone on since the preview."""
    same = "new", "replaced", "unchanged", "held", "running", "left_out", "superseded"
    cancelled = min(foreseen.cancelled, done.finished)
    failed = min(foreseen.failed, done.finished - cancelled)
    return {name: getattr(done, name) for name in same} | {
        "finished": done.finished - cancelled - failed,
        "failed": failed,
        "cancelled": cancelled,
        "refused": foreseen.refused + done.refused,
    }


def _require_not_input(flag: str, path: str | None, source: Input) -> None:
    if path:
        with storage.naming(path):
            if storage.locate(path)[1] in source.paths:
                raise PipelineError(f"{flag} names a file that is being read.")


def _states(store: Store, batch: pa.RecordBatch, *, campaign: str | None) -> pa.RecordBatch:
    """On an executor: add to each key whether it is waiting, running or not found."""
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
