"""Recurring messages, as a queue declares them."""

from typing import Any


class Schedulable:
    """The part of `Queue` that declares schedules."""

    name: str

    def __init__(self) -> None:
        self.schedules: list[Any] = []
