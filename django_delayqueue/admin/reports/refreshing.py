"""The server's side of refresh.js, which fetches a page again and swaps its figures."""

from typing import Any

from django.http import HttpRequest
from django.utils import dateformat

from ...core import clock
from .. import display

HEADER = "X-Delayqueue-Refresh"
SECONDS = 15


def context(request: HttpRequest) -> dict[str, Any]:
    found: dict[str, Any] = {
        # Exact counts read every row, which nobody should leave running by accident.
        "refresh_seconds": None if "all" in request.GET else SECONDS,
        "drawn_at": dateformat.format(display.local(clock.now()), "H:i:s T"),
    }
    if HEADER in request.headers:
        # Drawing the user's notices would use them up, and they are meant for another tab.
        found["messages"] = []
    return found
