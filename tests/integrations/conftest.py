import pytest

from tests.integrations import samples


@pytest.fixture
def use(db, settings):
    """Install middleware, by its name in samples.py or its path in `integrations`."""
    samples.calls.clear()
    samples.failures.clear()

    def use(*names):
        module = {True: "django_delayqueue.integrations", False: samples.__name__}
        paths = [f"{module['.' in name]}.{name}" for name in names]
        settings.DELAYQUEUE = {**settings.DELAYQUEUE, "MIDDLEWARE": paths}

    return use


@pytest.fixture
def script(use):
    """Use the decorated generator, named `offer`, `run` or `step`, as that hook."""
    use("Tenants", "Scripted")
    samples.Scripted.script.clear()
    return lambda hook: samples.Scripted.script.update({hook.__name__: hook})
