from tests.groups.conftest import clock, make_queue, model, now  # noqa: F401
from tests.worker.conftest import declare, open_gate  # noqa: F401
