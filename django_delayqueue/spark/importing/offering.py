"""Writing an import's good rows."""

from pyspark.sql import functions as F

from .checking import CheckedRows


def offer(
    checked: CheckedRows, queue: str, *, campaign: str | None, can_update: bool, connections: int
) -> None:
    rows, due = checked.good_rows, F.timestamp_millis("due_ms").alias("scheduled_at")
    if checked.source.layout.group:
        # One task writes all of a group, in the order of the files.
        shared = rows.repartition(connections, F.coalesce("group", "key"))
        in_order = shared.sortWithinPartitions("file", "place")
        messages = in_order.select("key", "payload", due, "priority", "group")
    else:
        messages = rows.select("key", "payload", due, "priority").coalesce(connections)
    options = {"campaign": campaign} if campaign else {}
    writer = messages.write.format("delayqueue").options(**options).mode("append")
    writer.save(queue=queue, can_update=can_update)
