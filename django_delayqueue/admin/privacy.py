"""Keeping what messages hold out of a list, for a user who may not see payloads."""

from collections.abc import Iterable
from typing import Any

from django.db.models import Model
from django.http import HttpRequest

from .base import Pages, may_see_payloads

ERROR_COLUMNS = frozenset({"lastError", "errorSummary"})
CONTENT_COLUMNS = ERROR_COLUMNS | {
    *("payload", "decoded_payload", "headers", "context"),
    *("progress", "trail", "result", "source"),
}


class PrivateColumns(Pages):
    """Takes columns that may quote a payload out of whatever a subclass has configured.

    A filter, a search or a sort by one would reveal it too, a guess at a time.
    """

    private_columns: frozenset[str] = CONTENT_COLUMNS
    public_stand_ins: dict[str, str] = {}
    """For each of our own columns that shows an error, the one that shows only its class."""

    def for_user(self, request: HttpRequest, names: Iterable[Any]) -> list[Any]:
        """The fields, lookups or filters that the user may have. They may be nested in tuples."""
        if may_see_payloads(request):
            return list(names)
        public = [each for each in names if not self._is_private(each)]
        return [self.public_stand_ins.get(n, n) if isinstance(n, str) else n for n in public]

    def _is_private(self, name: object) -> bool:
        if isinstance(name, tuple | list):
            return any(map(self._is_private, name))
        return isinstance(name, str) and name.lstrip("^=@").split("__")[0] in self.private_columns

    def get_list_display(self, request: HttpRequest) -> Any:
        return self.for_user(request, super().get_list_display(request))

    def get_list_filter(self, request: HttpRequest) -> Any:
        return self.for_user(request, super().get_list_filter(request))

    def get_search_fields(self, request: HttpRequest) -> Any:
        return self.for_user(request, super().get_search_fields(request))

    def get_fieldsets(self, request: HttpRequest, obj: Model | None = None) -> Any:
        return [
            (title, {**options, "fields": self.for_user(request, options["fields"])})
            for title, options in super().get_fieldsets(request, obj)
        ]

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        assert request is not None
        is_open = bool(self.for_user(request, [lookup]))
        return is_open and super().lookup_allowed(lookup, value, request)
