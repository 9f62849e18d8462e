"""Starting Spark, installing the format "delayqueue" in it, and running our own jobs on it."""

import os
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import pyarrow as pa
from py4j.protocol import Py4JJavaError  # type: ignore[import-untyped]
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.datasource import DataSource
from pyspark.sql.types import StructType

from ..db.store import Store
from ..exceptions import ConfigurationError, InvalidArgument
from . import versions
from .decryption import decrypt_batch
from .options import PipelineError
from .project import Project, closing_connections
from .reader import Column, Reader, choose_columns, schema_of
from .stream import StreamReader
from .writer import BatchWriter, StreamWriter

Batches = Iterator[pa.RecordBatch]

_JAVA = "The pipeline needs Java 17 or later: apt install default-jre-headless, or set JAVA_HOME"
_RAISED = re.compile(r"^(?:[\w.]+\.)?(\w+(?:Error|Exception)|Invalid\w+): .+", re.MULTILINE)


def session(*, master: str | None = None, remote: str | None = None) -> SparkSession:
    """Return the active session, spark-submit's, or a new one, with the format registered."""
    spark = SparkSession.getActiveSession()
    if spark is None or master or remote:
        spark = _start(master, remote or (None if master else os.environ.get("SPARK_REMOTE")))
    register(spark)
    return spark


def register(spark: SparkSession) -> None:
    """Install the format "delayqueue", for the databases and the queues as they are now."""
    install(spark, DelayQueueSource)


class DelayQueueSource(DataSource):
    """The format "delayqueue", for reads and writes, in batches or as streams."""

    project: ClassVar[Project]

    @classmethod
    def name(cls) -> str:
        return "delayqueue"

    def schema(self) -> StructType:
        # Spark does not say whether it wants a stream, so a stream has the live table's columns.
        return schema_of(self._columns())

    def reader(self, schema: StructType) -> Reader:
        return Reader(self.project, self.options, self._columns(schema))

    def streamReader(self, schema: StructType) -> StreamReader:
        # An older Spark does not tell a source where the last batch ended, which the ack needs.
        versions.require((4, 2), "readStream")
        return StreamReader(self.project, self.options, self._columns(schema))

    def writer(self, schema: StructType, overwrite: bool) -> BatchWriter:
        return BatchWriter(self.project, self.options, schema, overwrite)

    def streamWriter(self, schema: StructType, overwrite: bool) -> StreamWriter:
        return StreamWriter(self.project, self.options, schema, overwrite)

    def _columns(self, schema: StructType | None = None) -> list[Column]:
        chosen = choose_columns(self.options.get("table", "live"), self.options.get("columns"))
        if schema and schema.simpleString() != schema_of(chosen).simpleString():
            raise InvalidArgument("The schema is fixed. Narrow it with the option 'columns'.")
        return chosen


def install(spark: SparkSession, source: type[DataSource], **attributes: object) -> None:
    """Register a data source, with the project and these attributes set on its class."""
    # Spark pickles a class made here by value, which takes its attributes to the executors.
    bound = type(source.__name__, (source,), {"project": Project.capture(), **attributes})
    spark.dataSource.register(bound)


def _start(master: str | None, remote: str | None) -> SparkSession:
    builder = SparkSession.Builder()
    if remote:
        try:
            return builder.remote(remote).getOrCreate()
        except ImportError as error:
            raise ConfigurationError(
                "Spark Connect needs more packages: pip install 'pyspark[connect]'"
            ) from error
    if master:
        builder.master(master)
    if "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit has made every choice
        return builder.getOrCreate()
    home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=os.path.join(home, "bin") if home else None):
        raise ConfigurationError(_JAVA)
    if not master or master.startswith("local"):
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        builder.config("spark.executorEnv.PYTHONPATH", os.pathsep.join(filter(None, sys.path)))
    builder.appName("delayqueue").config("spark.log.level", "ERROR")
    builder.config("spark.ui.showConsoleProgress", sys.stderr.isatty())
    try:
        return builder.getOrCreate()
    except PySparkException as error:
        if error.getCondition() == "JAVA_GATEWAY_EXITED":
            raise ConfigurationError(f"Spark did not start. {_JAVA}") from error
        raise


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the cause of a failed job in one line, without the stack traces of two languages."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        text = str(error)
        causes = [found[0] for found in _RAISED.finditer(text.replace("\nCaused by: ", "\n"))]
        cause = causes[-1] if causes else " ".join(text.splitlines()[:2])
        raise PipelineError(f"Spark failed: {cause}") from error


@contextmanager
def kept(rows: DataFrame) -> Iterator[DataFrame]:
    """Compute rows once, on the executors' disks, for several steps to use."""
    rows = rows.persist(StorageLevel.DISK_ONLY)
    try:
        yield rows
    finally:
        rows.unpersist()


def decrypt(rows: DataFrame) -> DataFrame:
    """Decrypt the columns `payload`, `result`, `last_error` and `trail` of a read or an export."""
    project = Project.capture()

    def each(batches: Batches) -> Batches:
        project.set_up()
        return map(decrypt_batch, batches)

    return map_batches(rows, each, rows.schema)


def map_batches(
    rows: DataFrame, function: Callable[[Batches], Batches], schema: StructType | str
) -> DataFrame:
    """Run a function on the Arrow batches of each partition."""
    with warnings.catch_warnings():
        # PySpark checks the version of pandas, but does not use it here.
        warnings.filterwarnings("ignore", ".*pandas", FutureWarning)
        return rows.mapInArrow(function, schema)


def look_up(
    rows: DataFrame,
    queue: str,
    connections: int,
    find: Callable[[Store, pa.RecordBatch], pa.RecordBatch],
    schema: str,
) -> DataFrame:
    """Ask the queue's database about each batch, since the queue may be too long to read."""
    project = Project.capture()

    def each(batches: Batches) -> Batches:
        store = project.store(queue)
        with closing_connections():
            for batch in filter(len, batches):
                yield store.run(partial(find, store, batch))

    return map_batches(rows.coalesce(connections), each, schema)
