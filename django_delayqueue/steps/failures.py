"""The steps that have raised in one run, and whether the handler went on from each.

A failure that ends the run is only noted for the admin, so the retry calls the step again. But once
the handler goes on from one, every replay has to take the same branch. So it is recorded before the
handler's next call does anything, and from then on the step raises it again without being called.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pkgutil import resolve_name
from typing import Any
from urllib.error import HTTPError

from django.core.exceptions import ValidationError

from ..core import clock, strict_json
from ..exceptions import InvalidPayload, StepError
from ..lifecycle.exits import MAX_ERROR_LENGTH, storable, summary_of
from .records import CANCELLED, FAILED, FAILURES, RAISED, STEP, TENTATIVE, Record

Description = dict[str, Any]


def always() -> bool:
    return True


@dataclass(eq=False)
class Failure:
    """What one step has raised, and how much of that is on record."""

    error: BaseException
    record: Record
    """Its sort says how far the handler has gone on: not at all while it is still STEP."""
    is_known_here: Callable[[], bool] = always
    """Whether the code that is running now may have seen it. Another asyncio task need not have."""
    stored_as: str | None = None
    stands: Callable[[], bool] = always
    """False if its record was written in a transaction that has been rolled back since."""

    @property
    def is_settled(self) -> bool:
        return self.record.sort in (FAILED, CANCELLED)

    @property
    def is_unstored(self) -> bool:
        sort = self.record.sort
        return sort in (*FAILURES, CANCELLED) and not (sort == self.stored_as and self.stands())

    def to_store(self) -> Record:
        """Its record. Most failures are never stored, so the exception is described only now."""
        record = self.record
        return record if record.result else record._replace(result=as_json(self.error))


class Failures:
    """The failures of one run."""

    def __init__(self) -> None:
        self._by_error: dict[int, Failure] = {}
        self._open: list[Failure] = []
        """Those that are not settled, or whose records may still have to be written."""
        self._is_closed = False

    @property
    def are_open(self) -> bool:
        return bool(self._open)

    def raised(
        self, call: Record, error: BaseException, is_known_here: Callable[[], bool] = always
    ) -> None:
        """Note what a step's function has raised."""
        self._add(Failure(error, call._replace(finishedAt=clock.now_ms()), is_known_here))

    def replayed(
        self, record: Record, error: Exception, is_known_here: Callable[[], bool] = always
    ) -> None:
        """Note a recorded failure that is raised again."""
        sort = TENTATIVE if record.sort == TENTATIVE else FAILED
        self._add(Failure(error, record._replace(sort=sort), is_known_here, stored_as=sort))

    def _add(self, failure: Failure) -> None:
        self._by_error[id(failure.error)] = failure
        if not self._is_closed:
            self._open.append(failure)

    def close(self) -> None:
        """Note that the handler has ended. Tasks that outlive it cannot go on in its place."""
        self._is_closed = True

    def go_on(self, *, from_all: bool = False) -> None:
        """Note that the handler is making another call, or that its run has ended well."""
        if self._is_closed and not from_all:
            return
        self._open = [
            each
            for each in self._open
            if not each.is_settled or each.is_unstored or each.stands is not always
        ]
        for each in self._open:
            if not each.is_settled:
                sort = FAILED if from_all or each.is_known_here() else TENTATIVE
                is_error = isinstance(each.error, Exception)
                each.record = each.record._replace(sort=sort if is_error else CANCELLED)

    def unstored(self) -> list[Failure]:
        """Those that the handler has gone on from, and whose records have yet to be written."""
        return [each for each in list(self._open) if each.is_unstored]

    def fatal(self, error: BaseException) -> list[str]:
        """The ids of the settled failures that this error is, holds, or was raised from."""
        return [each.record.id for each in self._behind(error) if each.is_settled]

    def withdrawn(self, error: BaseException) -> list[str]:
        """The ids of the tentative records to delete, now that the run has ended in this error.

        There are none if it is the new failure of another step, which they may have led to.
        """
        behind = list(self._behind(error))
        if behind and not any(each.record.sort == TENTATIVE for each in behind):
            return []
        return [each.record.id for each in self._open if each.record.sort == TENTATIVE]

    def ending(self, error: BaseException) -> list[Record]:
        """The RAISED records of the steps to call again, now that the run has failed with this."""
        withdrawn = self.withdrawn(error)
        return [
            each.to_store()._replace(sort=RAISED)
            for each in self._open
            if isinstance(each.error, Exception)
            if each.record.sort == STEP or each.record.id in withdrawn
        ]

    def rolled_back(self, error: BaseException) -> list[Record]:
        """The same for the failures behind this error that were recorded in this run."""
        new = [each for each in self._behind(error) if each.is_settled and not each.record.result]
        return [each.to_store()._replace(sort=RAISED) for each in new]

    def _behind(self, error: BaseException) -> Iterator[Failure]:
        todo, seen = [error], set()
        while todo:
            if id(each := todo.pop()) in seen:
                continue
            seen.add(id(each))
            if (failure := self._by_error.get(id(each))) is None:
                todo += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
                todo += filter(None, [each.__cause__])
            elif isinstance(each, Exception):
                yield failure


# Storing an exception as JSON, and rebuilding it for a replay


def as_json(error: BaseException) -> str:
    return json.dumps(_describe(error))


def rebuild(record: Record) -> Exception:
    """The recorded exception, as its own class if possible, and otherwise as a `StepError`."""
    described = record.value
    if (error := _rebuild(described)) is None:
        return StepError(
            f"The step {record} failed earlier with {described['summary'].rstrip('.')}. "
            f"Its exception cannot be rebuilt as {described['class'].replace(':', '.')}."
        )
    error.add_note(f"The step {record} raised this in an earlier run.")
    return error


def _describe(error: BaseException) -> Description:
    cls = type(error)
    described: Description = {
        "summary": summary_of(error),
        "class": f"{cls.__module__}:{cls.__qualname__}",
    }
    with suppress(Exception):  # from a broken `__str__`, say, and then a replay gets a StepError
        attributes = {name: value for name, value in vars(error).items() if name != "__notes__"}
        kept = {name: value for name, value in attributes.items() if _is_storable(value)}
        # Unlike `args`, this has the file names of an OSError.
        args = _builtin_base(cls).__reduce__(error)[1]
        if isinstance(error, BaseExceptionGroup):
            described["members"], args = list(map(_describe, error.exceptions)), (error.message,)
        if isinstance(error, ValidationError):
            described["complaints"] = _complaints(error)
            if "params" in attributes.keys() - kept.keys():  # so fill them into the message now
                kept |= {"message": described["complaints"][0], "params": None}
        described |= {
            "text": _text(error),
            "args": [arg if _is_storable(arg) else _text(arg) for arg in args],
            "attributes": kept,
            "left_out": sorted(attributes.keys() - kept.keys()),
        }
    return described


def _complaints(error: ValidationError) -> Any:
    """Its messages and their codes, nested as its constructor takes them."""
    if hasattr(error, "error_dict"):
        return {name: list(map(_complaints, each)) for name, each in error.error_dict.items()}
    if hasattr(error, "message"):
        return [_text(error.messages[0]), error.code if _is_storable(error.code) else None]
    return list(map(_complaints, error.error_list))


def _from_complaints(complaints: Any) -> tuple[Any, ...]:
    """The arguments of the ValidationError that they describe."""
    if isinstance(complaints, dict):
        return ({name: _from_complaints(each)[0] for name, each in complaints.items()},)
    if complaints and isinstance(complaints[0], str):
        return tuple(complaints)
    return ([ValidationError(*each) for each in complaints],)


def _is_storable(value: object) -> bool:
    try:
        return len(strict_json.dumps(value)) <= MAX_ERROR_LENGTH
    except InvalidPayload:
        return False


def _text(value: object) -> str:
    return storable(str(value), MAX_ERROR_LENGTH)


def _builtin_base(cls: type[BaseException]) -> Any:
    return next(
        b for b in cls.__mro__ if b.__module__ == "builtins" and issubclass(b, BaseException)
    )


def _rebuild(described: Description) -> Exception | None:
    """The first attempt that gives the right class and the same text, if any does."""
    with suppress(Exception):
        cls = resolve_name(described["class"])
        for error in _instances(cls, described) if issubclass(cls, Exception) else ():
            attributes = vars(error)
            attributes.update(described["attributes"])
            # Reading one then raises, where the constructor's None could send a replay astray.
            for name in described["left_out"]:
                if attributes.get(name) is None:
                    attributes.pop(name, None)
            with suppress(Exception):
                if type(error) is cls and _text(error) == described["text"]:
                    return error
    return None


def _instances(cls: type[Exception], described: Description) -> Iterator[Exception]:
    """Ways to make the described exception, the most faithful first."""
    args, base = described["args"], _builtin_base(cls)
    if "members" in described:
        args = [*args, list(map(_rebuild, described["members"]))]
    if "complaints" in described:
        args = _from_complaints(described["complaints"])
    if issubclass(cls, HTTPError):  # it passes unknown attributes to its body, so it needs one
        (unreadable := BytesIO()).close()
        with suppress(Exception):
            yield cls("", 0, "", None, unreadable)  # type: ignore[arg-type]
    with suppress(Exception):
        yield cls(*args)
    # Many a constructor takes other arguments than those that it passes on, so go around it.
    for given in (args, [described["text"]]):
        with suppress(Exception):
            error = base.__new__(cls, *given)
            base.__init__(error, *given)
            yield error
