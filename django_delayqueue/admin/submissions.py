"""Carrying out a form once, however often a double click or a reload sends it.

Django masks the CSRF token anew for each page, so the token and the posted values identify one
submission, with no field of our own. Copies race to insert that fingerprint. The winner runs the
view, and the others wait for its answer and pass it on: a browser shows only the last response.
"""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import DatabaseError, IntegrityError, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.template.response import SimpleTemplateResponse, TemplateResponse
from django.utils.html import conditional_escape, format_html
from django.utils.safestring import mark_safe
from django.utils.translation import gettext

from ..core import clock
from ..core.clock import DAY_MS
from ..models import Submission

View = Callable[..., HttpResponse]

KEPT_MS = 7 * DAY_MS
PATIENCE_SECONDS = 20
"""How long a copy waits for the first one's answer. Proxies often give up after 30 s."""

_told: ContextVar[list[tuple[int, str]]] = ContextVar("told")


def only_once(view: View, site: admin.AdminSite) -> View:
    """Guard a view that, when it has done something, redirects or closes its popup."""

    @wraps(view)
    def guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if not (_comes_from_a_page(request) and site.has_permission(request)):
            return view(request, *args, **kwargs)
        submission = _Submission(request)
        return submission.claim() or submission.carry_out(lambda: view(request, *args, **kwargs))

    return guarded


def remember(level: int | str, message: object) -> None:
    """Note what the user is told, in case a copy of the form has to tell it again."""
    number = level if isinstance(level, int) else messages.DEFAULT_LEVELS[level.upper()]
    _told.get([]).append((number, conditional_escape(message)))  # type: ignore[arg-type]


def _comes_from_a_page(request: HttpRequest) -> bool:
    """Whether it is a POST of a form that Django has drawn.

    A script sends the cookie's shorter, unmasked secret, which is the same every time.
    """
    token = request.POST.get("csrfmiddlewaretoken", "")
    return request.method == "POST" and len(token) == CSRF_TOKEN_LENGTH


def _fingerprint(request: HttpRequest) -> str:
    files = [(name, each.name, each.size) for name, same in request.FILES.lists() for each in same]
    parts = [str(request.user.pk), request.get_full_path(), list(request.POST.lists()), files]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class _Submission:
    """One posted form, and the row that records what it was answered."""

    def __init__(self, request: HttpRequest) -> None:
        self.request, self.fingerprint = request, _fingerprint(request)
        self.row = Submission.objects.filter(pk=self.fingerprint)

    def claim(self) -> HttpResponse | None:
        """Record the form and return None. If it is a copy, return the response to give instead."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            first = self.row.first()
            if first is None and self._insert():
                return None
            if first and first.answer and "popup" in first.answer:
                return TemplateResponse(self.request, *first.answer["popup"])
            if first and first.answer:
                return self._repeat(**first.answer)
            if time.monotonic() > deadline:
                note = gettext(
                    "That form had been sent already, and has not finished. It was not started "
                    "again. Reload this page to see how far it has come."
                )
                messages.warning(self.request, note)
                return HttpResponseRedirect(self.request.get_full_path())
            time.sleep(0.05)

    def _insert(self) -> bool:
        try:
            with transaction.atomic(self.row.db):
                self.row.create(fingerprint=self.fingerprint, createdAt=clock.now())
        except IntegrityError:
            return False
        return True

    def carry_out(self, view: Callable[[], HttpResponse]) -> HttpResponse:
        told: list[tuple[int, str]] = []
        token = _told.set(told)
        try:
            response = view()
        except (PermissionDenied, Http404):
            self.row.delete()
            raise
        except Exception:
            # An action works in chunks, so some of it may be done. It must not start again.
            note = gettext("It failed, perhaps part of the way through.")
            with suppress(DatabaseError):  # the view's own error says more
                self._answer(self.request.get_full_path(), [(messages.ERROR, note)])
            raise
        finally:
            _told.reset(token)
        if isinstance(response, HttpResponseRedirect):
            self._answer(response.url, told)
            _forget_old_ones()
        elif popup := _closing_popup(response):
            self.row.update(answer={"popup": popup})
        else:
            self.row.delete()
        return response

    def _answer(self, url: str, told: list[tuple[int, str]]) -> None:
        self.row.update(answer={"url": url, "told": told})

    def _repeat(self, url: str, told: list[tuple[int, str]]) -> HttpResponse:
        note = gettext("Nothing was done a second time: that form had been sent already.")
        first = mark_safe(" ".join(html for _, html in told))  # `remember` has escaped it
        level = max((level for level, _ in told), default=messages.INFO)
        messages.add_message(self.request, level, format_html("{} {}", note, first))
        return HttpResponseRedirect(url)


def _closing_popup(response: HttpResponse) -> tuple[object, dict[str, str]] | None:
    """The template and context of the page with which Django closes a popup after a save."""
    if not isinstance(response, SimpleTemplateResponse):
        return None
    data = (response.context_data or {}).get("popup_response_data")
    return (response.template_name, {"popup_response_data": data}) if data else None


def _forget_old_ones() -> None:
    old = Submission.objects.filter(createdAt__lt=clock.now_ms() - KEPT_MS)
    # By key, since MySQL would lock the next row of a range, which may be another request's.
    if keys := list(old.values_list("pk", flat=True)[:100]):
        Submission.objects.filter(pk__in=keys).delete()
