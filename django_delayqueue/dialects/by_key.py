"""A number that differs from message to message, for use in Django's expressions."""

from collections.abc import Mapping
from typing import Any

from django.db.models import BigIntegerField, Func


class ByKey(Func):
    """The number that is given for a row's key. A `When` for each takes far longer to compile."""

    output_field = BigIntegerField()

    def __init__(self, numbers: Mapping[str, int]) -> None:
        super().__init__("pKey")
        self.numbers = numbers

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        key, params = compiler.compile(self.source_expressions[0])
        cases = " ".join([f"WHEN %s THEN {number:d}" for number in self.numbers.values()])
        return f"CASE {key} {cases} END", (*params, *self.numbers)
