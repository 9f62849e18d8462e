"""Small tools that several features share."""

from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import sync_to_async

Item = TypeVar("Item")
K = TypeVar("K")
P = ParamSpec("P")
R = TypeVar("R")


def grouped(items: Iterable[Item], key: Callable[[Item], K]) -> dict[K, list[Item]]:
    """Divide items by a key. The groups, and the items in each, keep their order."""
    groups: defaultdict[K, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def async_twin(method: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    """Make `aoffer` from `offer`, as Django's ORM does. Marks such as `alters_data` carry over."""

    @wraps(method)
    async def twin(*args: P.args, **kwargs: P.kwargs) -> R:
        return await sync_to_async(method)(*args, **kwargs)

    twin.__name__ = f"a{method.__name__}"
    return twin


def alters_data(method: Callable[P, R]) -> Callable[P, R]:
    """Keep templates from calling this method."""
    method.alters_data = True  # type: ignore[attr-defined]
    return method


def queryset_action(method: Callable[P, R]) -> Callable[P, R]:
    """Keep a queryset's method from templates and, like `delete()`, off its manager."""
    method.queryset_only = True  # type: ignore[attr-defined]
    return alters_data(method)
