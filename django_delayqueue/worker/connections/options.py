"""Connection options that let a worker and the site take turns at writing, as SQLite needs."""

from collections.abc import Collection
from contextlib import suppress
from textwrap import indent

from django.db import DEFAULT_DB_ALIAS, Error, connections

from ... import dialects
from ..log import logger


def apply_worker_options() -> None:
    """For every connection that this process opens from now on, in any thread."""
    for connection in connections.all():
        # All threads' connections to a database share this dictionary.
        settings = connection.settings_dict
        settings["OPTIONS"] = dialects.server(connection).worker_options() | settings["OPTIONS"]


def report_missing_settings(queue_aliases: Collection[str]) -> None:
    """The site's connections are in other processes, so only its settings can change them."""
    lines = []
    # Handlers write to the default database, wherever their queues are.
    for alias in sorted({DEFAULT_DB_ALIAS, *queue_aliases}):
        with suppress(Error):  # advice is no reason not to start
            lines += dialects.server(connections[alias]).missing_settings()
    if lines:
        logger.warning(
            "The site's requests can fail while this worker writes to SQLite. To make them wait "
            "their turn, add this to the end of your settings:\n\n%s\n",
            indent("\n".join(lines), "    "),
        )
