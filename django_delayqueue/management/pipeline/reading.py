"""What `import` and `cancel` share: the flags that say what to read, and reading it."""

import codecs
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.management import CommandError

from ... import db
from ...core import clock, registry, validation
from ...db.store import Store
from ..base import counted, positive_int
from . import Subcommand

if TYPE_CHECKING:
    from ...spark.importing.checker import Checker
    from ...spark.importing.checking import CheckedRows

FORMATS = ["csv", "jsonl", "json", "parquet", "xlsx"]
KEY_WARNINGS = ["undeclared-queue", "placeholder-key", "total-row", "odd-key"]


def known(look_up: Callable[[str], object], expected: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        try:
            look_up(text)
        except (LookupError, OSError, ValueError):
            raise ArgumentTypeError(f"expected {expected}, not {text!r}") from None
        return text

    return check


def add_reading_arguments(parser: ArgumentParser, warnings: Sequence[str]) -> None:
    add = parser.add_argument
    add("path", nargs="*", metavar="PATH", help="a file, a folder of them, or a glob")
    add("--table", metavar="NAME", help="instead of PATH, a table of Spark's catalog")
    add("--queue", required=True, metavar="NAME")
    keys = parser.add_mutually_exclusive_group().add_argument
    keys("--key", default="key", metavar="COLUMN", help="the keys (default: key)")
    keys("--key-template", metavar="TEXT", help="keys from columns, like spring/{shop}/{customer}")
    add("--dry-run", action="store_true", help="show what would happen, and change nothing")
    add("--rejects", metavar="PATH", help="list bad rows in this CSV file, and go on with the rest")
    add("--connections", type=positive_int, default=4, metavar="N", help="at most (default: 4)")
    add(
        "--accept",
        action="append",
        choices=warnings,
        metavar="WARNING",
        help=f"go on despite this one; may be repeated. One of {', '.join(warnings)}",
    )
    add(
        "--noinput",
        "--no-input",
        action="store_false",
        dest="interactive",
        help="never ask: stop at a warning that no flag accepts",
    )

    add = parser.add_argument_group("how the file is written").add_argument
    add("--format", choices=FORMATS, help="default: by the contents")
    add(
        "--encoding",
        type=known(codecs.lookup, "an encoding like cp1251"),
        help="of a file with no byte-order mark (default: UTF-8; Excel's is often cp1252)",
    )
    add("--header-line", type=positive_int, metavar="N", help="default: by the contents")
    add("--sheet", metavar="NAME", help="of a workbook that has several")
    add("--hidden", choices=["skip", "include"], help="a sheet's hidden rows and columns")
    add("--backslash-escapes", action="store_true", help='CSV with \\" for a quote, as from Spark')


class ReadingCommand(Subcommand):
    keys_only = False
    nothing_done = ""

    def layout_flags(self) -> dict[str, Any]:
        from ...spark.keys import KeyTemplate

        same = "key", "format", "encoding", "header_line", "sheet", "hidden", "backslash_escapes"
        template = self.options["key_template"]
        return {name: self.options[name] for name in same} | {
            "tz": settings.TIME_ZONE,
            "key_template": None if template is None else KeyTemplate(template),
        }

    @property
    def queue(self) -> str:
        return validation.name(self.options["queue"])

    @property
    def connections(self) -> int:
        is_single = db.server(Store.of(self.queue).connection).single_writer
        return 1 if is_single else int(self.options["connections"])

    @contextmanager
    def checked_rows(self) -> Iterator[tuple["CheckedRows", "Checker"]]:
        """Whatever can be refused without Spark is, since Spark takes a while to start."""
        from ...spark.files.layout import Layout
        from ...spark.importing import checking, inputs
        from ...spark.importing.checker import Checker
        from ...spark.project import Project

        options, project = self.options, Project.capture()
        project.require_plain(self.queue)
        self._require_usable(Store.of(self.queue).require_keys())
        layout, spark = Layout(**self.layout_flags()), None
        source: inputs.Input
        if options["table"] is None:
            source = inputs.Files(options["path"], layout)
        else:
            spark = self.session()
            source = inputs.Table(spark, options["table"], layout, keys_only=self.keys_only)
        for name in ("rejects", "missed"):
            checking.require_not_input(f"--{name}", options.get(name), source)
        self.progress(f"Reading {source}")
        spark = spark or self.session()
        checker = Checker(project, self.queue, source.layout, clock.now_ms(), self.keys_only)
        self.progress("Checking every row")
        with checking.checked(spark, source, checker, self.nothing_done) as rows:
            yield rows, checker

    def _require_usable(self, store: Store) -> None:
        if bool(self.options["path"]) == (self.options["table"] is not None):
            raise CommandError("Name what to read: either a PATH, or a table with --table.")
        if self.options["campaign"] is not None:
            validation.campaign(self.options["campaign"])

    def warn(self, found: Mapping[str, str]) -> dict[str, str]:
        """Print the warnings, and return the text of each by its name."""
        from ...spark.writer import undeclared

        warnings = dict(found)
        if self.queue not in registry.declared:
            warnings["undeclared-queue"] = undeclared(self.queue, registry.declared)
        for text in warnings.values():
            self.command.stderr.write(f"Warning: {text}", self.command.style.WARNING)
        return warnings

    def flag_for(self, warning: str) -> str:
        return f"--accept {warning}"

    def require_accepted(self, warnings: Mapping[str, str]) -> None:
        """Stop, unless a flag or the person at the terminal accepts each warning."""
        left = [name for name in warnings if name not in (self.options["accept"] or ())]
        if not left:
            return
        flags, stderr = ", and ".join(map(self.flag_for, left)), self.command.stderr
        if self.options["dry_run"]:
            self.say(f"To go on despite the warnings, a real run needs {flags}.")
            return
        if self.options["interactive"] and sys.stdin and sys.stdin.isatty() and stderr.isatty():
            stderr.write("Go on all the same? [y/N] ", str, ending="")
            stderr.flush()
            if sys.stdin.readline().strip().lower() in ("y", "yes"):
                return
        reasons = [f"{warnings[name].splitlines()[0].rstrip(':.')}." for name in left]
        advice = f"To go on all the same, pass {flags}."
        raise CommandError("\n".join([self.nothing_done, *reasons, advice]))

    def say_what_was_left(self, rows: "CheckedRows") -> None:
        if rows.repeated:
            self.say(f"Passed over {counted(rows.repeated, 'repeated row')}.")
        if rows.bad:
            self.say(f"Rejected {counted(rows.bad, 'row')}: see {self.options['rejects']}.")
