"""The checked rows as a whole: repeated keys, mixed dates, doubts, and what to do with bad rows."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from ..errors import PipelineError
from ..files import storage
from ..history import kept
from .checker import Checker
from .inputs import Input, naming

PROBLEMS_SHOWN = 10

_DOUBTS = {
    "null": "have a key or a group, such as NULL or #N/A, that may stand for a missing value",
    "range": "have a time, such as 09:00-11:00, that may be a range and was read with an offset",
}


class CheckedRows:
    """Creating one raises if the input cannot be used at all."""

    def __init__(self, source: Input, rows: DataFrame, nothing_done: str) -> None:
        self.source, self.rows, self.nothing_done = source, rows, nothing_done
        self.is_bad = rows.problem.isNotNull()
        is_good = ~self.is_bad & ~rows.is_repeat
        self.good_rows = rows.where(is_good)
        [self._found] = rows.agg(
            F.count("*").alias("total"),
            F.count_if(is_good).alias("good"),
            F.count_if(self.is_bad).alias("bad"),
            F.count_if(rows.is_fatal).alias("fatal"),
            *[F.count_if(is_good & (rows.doubt == doubt)).alias(doubt) for doubt in _DOUBTS],
            *[_first_where(rows.date_order == order).alias(order) for order in ("dmy", "mdy")],
        ).collect()
        self.good: int = self._found.good
        self.bad: int = self._found.bad
        self.repeated: int = self._found.total - self.good - self.bad
        if self._found.dmy and self._found.mdy:
            raise PipelineError(
                f"{nothing_done} One date has its day first ({source.where(*self._found.dmy)}), "
                f"and another its month ({source.where(*self._found.mdy)}). "
                "Mend them, or say which is right with --date-order dmy or --date-order mdy."
            )
        if self._found.fatal:
            raise self._refusal(rows.is_fatal, 1, "")

    def warnings(self) -> list[str]:
        found = []
        for doubt, text in _DOUBTS.items():
            if count := self._found[doubt]:
                rows = _in_order(self.good_rows.where(F.col("doubt") == doubt))
                lines = [
                    f"  {self.source.where(row.file, row.place)}: {row.row!r:.100}"
                    for row in rows.limit(PROBLEMS_SHOWN).collect()
                ]
                found.append("\n".join([f"{count:,} of the rows {text}:", *lines]))
        return found

    def refuse_or_reject(self, rejects: str | None) -> None:
        if rejects:
            self._write_rejects(rejects)
        elif self.bad:
            share = f"{self.bad:,} of {self._found.total:,} rows"
            advice = f" {share} are bad: mend them, or pass --rejects PATH."
            raise self._refusal(self.is_bad, PROBLEMS_SHOWN, advice)

    def _refusal(self, which: Column, most: int, advice: str) -> PipelineError:
        # Nobody can look a row up by its number in a table, so the row itself is shown.
        lines = [
            f"{self.source.where(row.file, row.place)}: {row.problem}"
            + ("" if self.source.paths else f" The row is {row.row!r:.200}")
            for row in _in_order(self.rows.where(which)).limit(most).collect()
        ]
        return PipelineError("\n".join([f"{self.nothing_done}{advice}", *lines]))

    def _write_rejects(self, path: str) -> None:
        with naming(path):
            system, inner = storage.locate(path)
            stream = system.open_output_stream(inner)
        with io.TextIOWrapper(stream, "utf-8", newline="") as text:
            writer = csv.writer(text)
            writer.writerow(["file", "place", "problem", "row"])
            for file, place, problem, row in _in_order(
                self.rows.where(self.is_bad)
            ).toLocalIterator():
                # Or a spreadsheet would run it as a formula.
                quoted = f"'{row}" if row.lstrip().startswith(("=", "+", "-", "@")) else row
                writer.writerow([self.source.part(file), place, problem, quoted])


@contextmanager
def checked(
    spark: SparkSession, source: Input, checker: Checker, nothing_done: str
) -> Iterator[CheckedRows]:
    with kept(_with_repeats(source.rows(spark, checker), source)) as rows:
        yield CheckedRows(source, rows, nothing_done)


def require_not_input(rejects: str | None, source: Input) -> None:
    if rejects:
        with naming(rejects):
            if storage.locate(rejects)[1] in source.paths:
                raise PipelineError("--rejects names a file that is being read.")


def _with_repeats(rows: DataFrame, source: Input) -> DataFrame:
    """A key's later rows are repeats if they say the same as its first, and else problems."""
    # Bad rows have no key, and would otherwise all go to one task.
    alike = Window.partitionBy("key", F.when(rows.key.isNull(), rows.place))
    in_order = alike.orderBy("file", "place")
    message = F.struct("payload", "due_ms", "priority", "group")
    elsewhere = " of an earlier file" if source.paths else " of an earlier partition"
    clash = F.format_string(
        f"The key '%s' is also on {source.unit} %d%s, with another message.",
        rows.key,
        F.first("place").over(in_order),
        F.when(F.first("file").over(in_order) == rows.file, "").otherwise(elsewhere),
    )
    differs = ~message.eqNullSafe(F.first(message).over(in_order))
    return rows.withColumns(
        {
            "is_repeat": F.row_number().over(in_order) > 1,
            "problem": F.when(differs, clash).otherwise(rows.problem),
        }
    )


def _first_where(condition: Column) -> Column:
    return F.min(F.when(condition, F.struct("file", "place")))


def _in_order(rows: DataFrame) -> DataFrame:
    return rows.select("file", "place", "problem", "row").orderBy("file", "place")
