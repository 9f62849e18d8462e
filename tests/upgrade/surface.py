"""Prints, as JSON, what a program can rely on in the copy of the package that it imports.

    python -m tests.upgrade.surface MODULE ... < dotted-paths.json

It describes what the modules export, and those of the dotted paths that lead somewhere.
"""

import argparse
import enum
import inspect
import json
import re
import sys
import typing
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import django
from django.conf import settings
from django.contrib import admin
from django.core import management
from django.dispatch import Signal

import django_delayqueue

PACKAGE = "django_delayqueue"
FOLDER = Path(django_delayqueue.__file__).parent
# Spelled as if they were public, but on no page of the docs.
INTERNAL = {
    "DelayQueueBackend": "declare_delay_queues prepare",
    "DelayQueueTask": "of",
    "Envelope": "__init__",
    "MessageManager": "messages_of report_progress",
    "Queue": "handlers keep_ms kind lease_ms manager of_kind schedules suspect_lapses timeout_ms "
    "timeout_of",
    "Retry": "delay_ms",
}
SPECIAL_METHODS = ("__init__", "__call__")
UNSTATED = "a key of a TypedDict"


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith(PACKAGE)


def exported(module):
    """Its `__all__`, or else what it defines itself."""
    own = [
        name
        for name, thing in vars(module).items()
        if isinstance(thing, Signal) or getattr(thing, "__module__", "") == module.__name__
    ]
    return getattr(module, "__all__", [name for name in own if not name.startswith("_")])


def public_paths(modules):
    for module in modules:
        for name in exported(module):
            yield f"{module.__name__}.{name}"
            # Migrations, pickles and stored errors name a class by the module that defines it.
            if inspect.isclass(thing := getattr(module, name)):
                yield f"{thing.__module__}.{name}"


def shown(value):
    """Equal in two processes if the value is the same, which `repr` need not be."""
    if value is None or isinstance(value, bool | str | bytes | list | tuple):
        return repr(value)
    return repr(float(value)) if isinstance(value, int | float) else f"a {type(value).__name__}"


def parameters(function):
    found = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        annotation = each.annotation
        if isinstance(annotation, str) and annotation.startswith("Unpack["):
            annotation = eval(annotation, inspect.unwrap(function).__globals__)
        if each.kind is each.VAR_KEYWORD and typing.get_origin(annotation) is typing.Unpack:
            [keywords] = typing.get_args(annotation)
            for name in keywords.__annotations__:
                default = None if name in keywords.__required_keys__ else UNSTATED
                found[name] = {"position": None, "by name": True, "default": default}
        elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            stars = "*" if each.kind is each.VAR_POSITIONAL else "**"
            found[stars] = {"position": None, "by name": False, "default": "empty"}
        else:
            by_name = each.kind is not each.POSITIONAL_ONLY
            found[each.name if by_name else f"#{position}"] = {
                "position": None if each.kind is each.KEYWORD_ONLY else position,
                "by name": by_name,
                "default": None if each.default is each.empty else shown(each.default),
            }
    return found


def describe(path, thing, samples):
    yield path, {}
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        yield f"{path}()", {"async": inspect.iscoroutinefunction(thing), "takes": parameters(thing)}
    elif isinstance(thing, enum.Enum):
        yield f"{path}.value", {"value": thing.value}
    elif isinstance(thing, tuple | list) and path.rpartition(".")[2].isupper():
        yield from ((f"{path}: {item}", {}) for item in thing)
    elif inspect.isclass(thing) and is_ours(thing):
        yield from describe_class(path, thing, samples)


def describe_class(path, cls, samples):
    for base in cls.__mro__[1:]:
        if not is_ours(base) or issubclass(base, BaseException):
            yield f"{path} is a {base.__name__}", {}
    if issubclass(cls, tuple):  # One more field would break `key, outcome = result`.
        yield f"{path} unpacks", {"into": cls._fields}
    names = {*dir(cls), *dir(samples.get(cls)), *getattr(cls, "__dataclass_fields__", ())}
    names = {name for name in names if not name.startswith("_") or name in SPECIAL_METHODS}
    if cls.__module__.startswith(f"{PACKAGE}.admin"):  # Subclasses may use what Django documents.
        names &= set(dir(admin.ModelAdmin))
    for name in names - set(INTERNAL.get(cls.__name__, "").split()):
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, classmethod | staticmethod):
            member = getattr(cls, name)
        yield from describe(f"{path}.{name}", member, samples)


def make_samples():
    """An instance of each class that may set attributes on its instances alone."""
    from django_delayqueue import JSON, Queue, Retry, Topic, status

    management.call_command("migrate", PACKAGE, verbosity=0)
    queue = Queue("sample")
    queue.offer(1)
    made = [queue, queue.poll(), Topic("sample"), JSON(), Retry(1), status.Overview()]
    return {type(each): each for each in made}


def describe_parser(path, parser):
    required = [each.dest for each in parser._actions if each.required]
    yield path, {"requires": required}
    positionals = [each for each in parser._actions if not each.option_strings]
    for action in parser._actions:
        for flag in action.option_strings or [f"#{positionals.index(action)}"]:
            # call_command() goes by `dest`.
            facts = {"dest": action.dest, "nargs": action.nargs, "default": shown(action.default)}
            yield f"{path} {flag}", facts
            yield from ((f"{path} {flag} {choice}", {}) for choice in action.choices or ())
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from describe_parser(f"{path} {name}", subparser)


def commands():
    for name, app in management.get_commands().items():
        if app == PACKAGE:
            parser = management.load_command_class(app, name).create_parser("manage.py", name)
            yield from describe_parser(f"manage.py {name}", parser)


def options():
    # Found by what it holds, since its module is internal and may move.
    modules = [module for name, module in sys.modules.items() if name.startswith(PACKAGE)]
    classes = {each for module in modules for each in vars(module).values() if type(each) is type}
    [holder] = [each for each in classes if hasattr(each, "MAX_PAYLOAD_BYTES")]
    for name in filter(str.isupper, dir(holder)):
        yield f"DELAYQUEUE[{name}]", {"default": shown(getattr(holder, name))}


def check_ids():
    for path in FOLDER.rglob("*.py"):
        for id in re.findall(r'"(delayqueue\.[EW]\d+)"', path.read_text()):
            yield f"check {id}", {}


def admin_routes():
    for model, model_admin in admin.site._registry.items():
        for route in model_admin.urls if is_ours(model) else ():
            yield f"admin {model._meta.model_name}/{route.pattern} named {route.name}", {}


def metrics():
    from django_delayqueue.prometheus import QueueCollector

    yield from ((f"metric {family.name}", {}) for family in QueueCollector().describe())


def main():
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
        INSTALLED_APPS=[f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes")]
        + [PACKAGE],
    )
    django.setup()
    samples = make_samples()
    modules = []
    for name in sys.argv[1:]:
        with suppress(ImportError):  # Its names will be missed.
            modules.append(import_module(name))
    paths = sorted({*public_paths(modules), *json.load(sys.stdin)})
    facts = {}
    for module in modules:
        facts |= {f"{module.__name__} exports {n}": {} for n in getattr(module, "__all__", ())}
    for path in paths:
        module, _, name = path.rpartition(".")
        with suppress(ImportError):
            if (thing := getattr(import_module(module), name, None)) is not None:
                facts.update(describe(path, thing, samples))
    for more in (commands, options, check_ids, admin_routes, metrics):
        facts.update(more())
    json.dump({"code": str(FOLDER.parent), "paths": paths, "facts": facts}, sys.stdout)


if __name__ == "__main__":
    main()
