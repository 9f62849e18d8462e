"""Middleware for the tests, as a project would write it."""

from contextlib import contextmanager
from contextvars import ContextVar

from django_delayqueue import Middleware

tenant = ContextVar("tenant", default=None)
calls = []
failures = []


@contextmanager
def as_tenant(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


class Tenants(Middleware):
    @contextmanager
    def around_offer(self, queue, context):
        calls.append((queue.name, len(context.message_keys)))
        if tenant.get() is not None:
            context["tenant"] = tenant.get()
        yield

    def around_run(self, messages):
        return as_tenant(messages[0].context.get("tenant"))

    def attempt_failed(self, message, exception, will_retry):
        failures.append((message.key, type(exception).__name__, will_retry, tenant.get()))


def _nothing(argument):
    yield


class Scripted(Middleware):
    """Each hook does what the test has put in `script`, a generator function."""

    script = {}

    def around_offer(self, queue, context):
        return self._follow("offer", context)

    def around_run(self, messages):
        return self._follow("run", messages)

    def around_step(self, message, name):
        return self._follow("step", name)

    def _follow(self, hook, argument):
        return contextmanager(self.script.get(hook, _nothing))(argument)


class Undecorated(Middleware):
    def around_run(self, messages):
        yield


class Async(Middleware):
    async def around_run(self, messages):
        yield
