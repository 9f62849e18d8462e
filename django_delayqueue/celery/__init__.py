"""Celery's broker, at the URL `delayqueue://`. Importing this package makes the URL known.

Celery's own worker, beat and result backends stay as they are.
"""

import django
from django.apps import apps
from kombu.transport import TRANSPORT_ALIASES

from . import coroutines as coroutines  # which has to see connections open


def _transport() -> str:
    if not (apps.ready or apps.loading):  # as in `celery inspect`, which does not set Django up
        django.setup()
    return f"{__name__}.transport:Transport"


TRANSPORT_ALIASES["delayqueue"] = _transport
