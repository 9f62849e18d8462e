"""The worker's log, and how it reports an error that keeps coming back."""

import logging
import time

from django.db import Error

from ..db.transactions import backoff

logger = logging.getLogger("django_delayqueue.worker")

# A lasting problem is logged again after this many seconds.
REPORT_EVERY = 30.0


class ErrorBackoff:
    """Paces a loop whose work keeps failing, and keeps it from flooding the log."""

    def __init__(self, activity: str) -> None:
        self.activity = activity
        self.retry_at = 0.0
        self.began_at: float | None = None
        self.failed_at = 0.0
        self.error: Exception | None = None
        self._failures = 0
        self._reported_at: float | None = None

    def failed(self, error: Exception) -> float:
        """Note a failure, and return the seconds to wait. Only a bug is logged with a traceback."""
        self._failures += 1
        self.failed_at = now = time.monotonic()
        self.began_at, self.error = self.began_at or now, error
        if self._reported_at is None or now > self._reported_at + REPORT_EVERY:
            self._reported_at = now
            text = "Could not %s, and will keep trying: %s"
            trace = None if isinstance(error, Error) else error
            logger.warning(text, self.activity, error, exc_info=trace)
        self.retry_at = now + backoff(self._failures)
        return self.retry_at - now

    def ended(self) -> None:
        """Note a success, which ends any run of failures."""
        if self._failures:
            logger.info("Can %s again.", self.activity)
            self._failures, self._reported_at, self.began_at, self.error = 0, None, None, None
            self.retry_at = 0.0


def show_on_stderr(verbosity: int) -> None:
    """Send our log to stderr, unless the project has set up logging. Django's would hide it."""
    ours = logging.getLogger("django_delayqueue")
    if ours.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
    ours.addHandler(handler)
    if ours.level == logging.NOTSET and logging.getLogger().level == logging.WARNING:  # as shipped
        ours.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))


def megabytes(size: int) -> str:
    return f"{size / 2**20:.0f}M"
