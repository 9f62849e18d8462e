"""The checked rows as a whole: repeated keys, mixed dates, doubts, and what to do with bad rows."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from ..files.storage import write_csv
from ..options import PipelineError
from ..sessions import kept
from .checker import Checker
from .inputs import Input

PROBLEMS_SHOWN = 10

_DOUBTS = {
    "placeholder-key": "a key or a group, such as NULL or #N/A, that may stand for a missing value",
    "total-row": "a key or a group, such as Total, that may be the label of a sum",
    "odd-key": "a key or a group that would not match the one that people see, because it has "
    "an invisible character, an apostrophe before its digits, or an ending such as .0",
    "formula-error": "a field, such as #DIV/0! or #N/A, that is a spreadsheet's error",
    "time-range": "a time, such as 09:00-11:00, that may be a range and was read with an offset",
}


class CheckedRows:
    """All the rows of an input, counted. Creating one raises if they cannot be used at all."""

    def __init__(self, source: Input, rows: DataFrame, now_ms: int, nothing_done: str) -> None:
        self.source, self.rows, self.now_ms, self.nothing_done = source, rows, now_ms, nothing_done
        self.is_bad = rows.problem.isNotNull()
        is_good = ~self.is_bad & ~rows.is_repeat
        self.good_rows = rows.where(is_good)
        [self._found] = rows.agg(
            F.count("*").alias("total"),
            F.count_if(is_good).alias("good"),
            F.count_if(self.is_bad).alias("bad"),
            F.count("due_ms").alias("timed"),
            F.count_if(rows.is_fatal).alias("fatal"),
            *[F.count_if(is_good & rows.doubts.contains(name)).alias(name) for name in _DOUBTS],
            *[_first_where(rows.date_order == order).alias(order) for order in ("dmy", "mdy")],
        ).collect()
        self.good: int = self._found.good
        self.bad: int = self._found.bad
        self.has_times = bool(self._found.timed)
        self.repeated: int = self._found.total - self.good - self.bad
        if self._found.dmy and self._found.mdy:
            raise PipelineError(
                f"{nothing_done} One date has its day first ({source.where(*self._found.dmy)}), "
                f"and another its month ({source.where(*self._found.mdy)}). "
                "Mend them, or say which is right with --date-order dmy or --date-order mdy."
            )
        if self._found.fatal:
            raise self._refusal(rows.is_fatal, 1, "")

    def warnings(self) -> dict[str, str]:
        """Return the text of each warning, by its name."""
        found = {}
        for doubt, text in _DOUBTS.items():
            if count := self._found[doubt]:
                rows = _in_order(self.good_rows.where(F.col("doubts").contains(doubt)))
                lines = [
                    f"  {self.source.where(row.file, row.number)}: {row.row!r:.100}"
                    for row in rows.limit(PROBLEMS_SHOWN).collect()
                ]
                verb = "has" if count == 1 else "have"
                found[doubt] = "\n".join([f"{count:,} of the rows {verb} {text}:", *lines])
        return found

    def refuse_or_reject(self, rejects: str | None) -> None:
        """List the bad rows in the file `rejects`. Without one, raise if there are any."""
        if rejects:
            self._write_rejects(rejects)
        elif self.bad:
            share = f"{self.bad:,} of {self._found.total:,} rows"
            advice = f" {share} are bad: mend them, or pass --rejects PATH."
            raise self._refusal(self.is_bad, PROBLEMS_SHOWN, advice)

    def _refusal(self, which: Column, most: int, advice: str) -> PipelineError:
        # Nobody can look a row up by its number in a table, so the row itself is shown.
        lines = [
            f"{self.source.where(row.file, row.number)}: {row.problem}"
            + ("" if self.source.paths else f" The row is {row.row!r:.200}")
            for row in _in_order(self.rows.where(which)).limit(most).collect()
        ]
        return PipelineError("\n".join([f"{self.nothing_done}{advice}", *lines]))

    def _write_rejects(self, path: str) -> None:
        bad = _in_order(self.rows.where(self.is_bad)).toLocalIterator()
        rows = ([self.source.part(file), *rest] for file, *rest in bad)
        write_csv(path, ["file", "place", "problem", "row"], rows)


@contextmanager
def checked(
    spark: SparkSession, source: Input, checker: Checker, nothing_done: str
) -> Iterator[CheckedRows]:
    """Check every row, and keep the results for the steps that follow."""
    with kept(_with_repeats(source.rows(spark, checker), source)) as rows:
        yield CheckedRows(source, rows, checker.now_ms, nothing_done)


def _with_repeats(rows: DataFrame, source: Input) -> DataFrame:
    """Mark a key's later rows as repeats if they say the same as its first, else as problems."""
    # Bad rows have no key, and would otherwise all go to one task.
    alike = Window.partitionBy("key", F.when(rows.key.isNull(), rows.number))
    in_order = alike.orderBy("file", "number")
    message = F.struct("payload", "due_ms", "priority", "group")
    elsewhere = " of an earlier file" if source.paths else " of an earlier partition"
    clash = F.format_string(
        f"The key '%s' is also on {source.unit} %d%s, with another message.",
        rows.key,
        F.first("number").over(in_order),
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
    return F.min(F.when(condition, F.struct("file", "number")))


def _in_order(rows: DataFrame) -> DataFrame:
    return rows.select("file", "number", "problem", "row").orderBy("file", "number")
