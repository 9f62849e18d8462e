"""The type variable of a payload. Its default lets `Queue("mail")` go without an annotation."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `default` is new in Python 3.13, and every checker has typing_extensions
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")
