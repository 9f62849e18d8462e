"""The format "delayqueue"."""

from typing import ClassVar

from pyspark.sql.datasource import DataSource
from pyspark.sql.types import StructType

from ..exceptions import InvalidArgument
from . import columns, versions
from .project import Project
from .reader import Reader
from .stream import StreamReader
from .writer import BatchWriter, StreamWriter


class DelayQueueSource(DataSource):
    project: ClassVar[Project]

    @classmethod
    def name(cls) -> str:
        return "delayqueue"

    def schema(self) -> StructType:
        # Spark does not say whether it wants a stream, so a stream has the live table's columns.
        return columns.schema(self._columns())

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

    def _columns(self, schema: StructType | None = None) -> list[columns.Column]:
        chosen = columns.choose(self.options.get("table", "live"), self.options.get("columns"))
        if schema and schema.simpleString() != columns.schema(chosen).simpleString():
            raise InvalidArgument("The schema is fixed. Narrow it with the option 'columns'.")
        return chosen
