"""Why the first message of a group keeps the others waiting, in people's words."""

from django.utils.html import format_html
from django.utils.translation import gettext, ngettext

from ..models import AbstractDelayedMessage
from ..models.columns import state_of
from ..steps.waits import KINDS
from . import display


def reason(first: AbstractDelayedMessage) -> str | None:
    """A sentence, or None unless it waits for something of its own."""
    state, sort = state_of(first), (first.waitsFor or "").partition("/")[0]
    if state == "retrying":  # `waitsFor` stays if a workflow fails as it resumes
        text = ngettext(
            "That message has failed once, and is retried {when}.",
            "That message has failed {failures} times, and is retried {when}.",
            first.failureCount,
        )
    elif state == "scheduled" and not sort:
        text = gettext("That message was put off, and runs {when}.")
    elif state in ("scheduled", "blocked") and sort in KINDS:
        text = KINDS[sort].sentence(has_deadline=state == "scheduled")
    else:
        return None
    when = None if state == "blocked" else display.when(first.scheduledAt)
    return format_html(text, failures=first.failureCount, when=when)
