"""The subcommands of `manage.py delayqueue_pipeline`.

They import PySpark late, so that --help works without it.
"""

import os
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from django.core.management import BaseCommand

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

Result = dict[str, Any]


class Subcommand:
    """One step of the pipeline, with the means to print and to start Spark."""

    help = ""

    def __init__(self, command: BaseCommand, options: dict[str, Any]) -> None:
        self.command, self.options, self.started = command, options, time.monotonic()

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        raise NotImplementedError

    def handle(self) -> Result:
        """Do the work, and return what --json prints."""
        raise NotImplementedError

    def say(self, text: str) -> None:
        """Print for people. With --json, standard output has to hold the JSON alone."""
        stream = self.command.stderr if self.options["json"] else self.command.stdout
        # A name that the log's encoding lacks is escaped, so that it cannot stop an import.
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding), str)

    def progress(self, text: str) -> None:
        if self.options["verbosity"]:
            self.command.stderr.write(f"[{time.monotonic() - self.started:4.0f} s] {text}", str)

    def session(self) -> "SparkSession":
        from ...spark import session

        self.progress("Starting Spark")
        with _output_to_stderr():
            return session(master=self.options["master"], remote=self.options["remote"])


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Send output to stderr. A JVM that starts meanwhile keeps that, and spoils no result."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
