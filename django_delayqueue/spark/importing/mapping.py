"""Running our own code on the Arrow batches of a frame."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from ...storage.store import Store
from ..project import Project, closing_connections


def map_batches(rows: DataFrame, function: Callable[[Any], Any], schema: str) -> DataFrame:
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
    """Ask the queue's database about each batch, by key. The queue may be far too long to read."""
    project = Project.capture()

    def each(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        store = project.store(queue)
        with closing_connections():
            for batch in filter(len, batches):
                yield store.run(partial(find, store, batch))

    return map_batches(rows.coalesce(connections), each, schema)
