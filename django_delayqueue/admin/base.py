"""The base classes of the admin's pages: their URLs, permissions, rendering and log."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import wraps
from typing import TYPE_CHECKING, Any

from django import forms
from django.apps import apps
from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin import helpers
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import IS_POPUP_VAR, TO_FIELD_VAR, get_content_type_for_model
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.db.models import Model, QuerySet
from django.forms import BaseForm
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, URLPattern, path, reverse
from django.utils.functional import Promise
from django.utils.http import urlencode
from django.utils.module_loading import import_string
from django.utils.text import capfirst
from django.utils.translation import ngettext

from ..core import clock
from ..cron.timetables import is_schedulable
from ..lifecycle.bulk import KindAndKey
from ..models import AbstractDelayedMessage, ArchivedMessage, QueueState
from ..status import inventory
from . import submissions
from .display import Text
from .submissions import View

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

Context = dict[str, Any]
"""The variables of a template, or of one row in it."""
Message = AbstractDelayedMessage | ArchivedMessage

TEMPLATES = "admin/delayqueue"
COUNT_LIMIT = 1000
"""Where counting stops, so that a page costs the same in a table of any size."""


def require(permission: bool) -> None:
    """Answer 403 unless the user has the permission."""
    if not permission:
        raise PermissionDenied


def may_see_payloads(request: HttpRequest) -> bool:
    """Whether the user may see what messages hold, in any table.

    That is payloads, and whatever may quote them: results, errors' texts, progress, headers, step
    records and events. Without it a page shows states, keys, times and errors' classes.
    """
    user: Any = request.user
    return bool(user.has_perm("django_delayqueue.view_payloads"))


def seen_at(request: HttpRequest) -> int:
    """When the page was drawn, in ms. For an action, that is the page which it was chosen on."""
    posted = request.POST.get("seen", "")
    if posted.isdecimal() and len(posted) < 15:
        return int(posted)
    return int(vars(request).setdefault("delayqueue_seen", clock.now_ms()))


def without_request_transaction(urls: list[URLPattern], only: str = "") -> Iterator[URLPattern]:
    """Exempt from ATOMIC_REQUESTS the views whose names end with `only`.

    Otherwise an action would keep the locks of all its chunks until its end.
    """
    for url in urls:
        for alias in connections if str(url.name).endswith(only) else ():
            transaction.non_atomic_requests(alias)(url.callback)
        yield url


def alias_of(row: Model) -> str:
    """The database that a row was read from."""
    return str(row._state.db)


def db_parameter(using: str | None) -> str | None:
    """The `db` parameter of a link to a list. It is left out if there is only one database."""
    return using if len(inventory.databases()) > 1 else None


class Pages(ModelAdmin):
    """A ModelAdmin with helpers for custom pages.

    They are named so as not to clash with a project's own admin methods.
    """

    # Unfold shows the button that runs an action only beside a list of its own.
    action_form = (
        import_string("unfold.forms.ActionForm")
        if apps.is_installed("unfold")
        else helpers.ActionForm
    )
    show_add_link = True  # or Unfold draws none
    shown_to_tenants = False
    """Whether django-tenants' tenants get these pages, which have every tenant's messages."""

    class Media:
        css = {"all": ["delayqueue/admin.css", "delayqueue/reports.css", "delayqueue/themes.css"]}
        js = ["delayqueue/times.js", "delayqueue/filters.js", "delayqueue/address.js"]

    @property
    def urls(self) -> list[URLPattern]:
        """The URLs, with every form made safe to submit twice, those of a subclass too."""
        # Copies, since a subclass may give the same objects again, and two guards would deadlock.
        urls = list(map(copy, super().urls))
        for url in urls:
            if isinstance(url, URLPattern):
                url.callback = self._if_shown(submissions.only_once(url.callback, self.admin_site))
        return urls

    def has_module_permission(self, request: HttpRequest) -> bool:
        return self._is_shown(request) and super().has_module_permission(request)

    def _is_shown(self, request: HttpRequest) -> bool:
        schema = getattr(getattr(request, "tenant", None), "schema_name", None)
        public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
        return self.shown_to_tenants or schema in (None, public)

    def _if_shown(self, view: View) -> View:
        @wraps(view)
        def guarded(request: HttpRequest, /, *args: Any, **kwargs: Any) -> HttpResponse:
            if not self._is_shown(request):
                raise Http404("The queue's pages are only in the public schema's admin.")
            return view(request, *args, **kwargs)

        return guarded

    def message_user(
        self,
        request: HttpRequest,
        message: Text,
        level: int | str = messages.INFO,
        extra_tags: str = "",
        fail_silently: bool = False,
    ) -> None:
        super().message_user(request, message, level, extra_tags, fail_silently)
        submissions.remember(level, message)

    def page_path(self, route: str, view: View, name: str) -> URLPattern:
        """The URL pattern of a page of our own, named as Django names the model's."""
        name = f"{self.opts.app_label}_{self.opts.model_name}_{name}"
        url: URLPattern = path(route, self.admin_site.admin_view(view), name=name)
        return next(without_request_transaction([url]))

    def page_url(
        self, name: str, *args: str, model: type[Model] | None = None, **query: object
    ) -> str | None:
        """The URL of a page of this site, or None if its model is not registered there."""
        opts = (model or self.model)._meta
        view = f"admin:{opts.app_label}_{opts.model_name}_{name}"
        try:
            url = reverse(view, args=args, current_app=self.admin_site.name)
        except NoReverseMatch:
            return None
        given = {name: str(value) for name, value in query.items() if value is not None}
        return f"{url}?{urlencode(given)}" if given else url

    def may_view(self, request: HttpRequest, model: type[Model]) -> bool:
        """Whether the model has an admin on this site which the user may open."""
        site = self.admin_site
        return site.is_registered(model) and (
            site.get_model_admin(model).has_view_or_change_permission(request)
        )

    def may_run_task(self, request: HttpRequest, path: str) -> bool:
        """Whether the user may run a task with arguments of their own, or at times of their own."""
        return getattr(request.user, "is_superuser", False) or is_schedulable(path)

    def list_url(self, request: HttpRequest, model: type[Model], **query: object) -> str | None:
        """A link to another list, for a user who may follow it."""
        allowed = self.may_view(request, model)
        return self.page_url("changelist", model=model, **query) if allowed else None

    def report_url(self, request: HttpRequest, name: str, **query: object) -> str | None:
        """A link to the Groups or Campaigns page, for a user who may follow it."""
        allowed = self.may_view(request, QueueState)
        return self.page_url(name, model=QueueState, **query) if allowed else None

    def visible_urls(
        self, request: HttpRequest, model: type[Model], using: str, ids: Sequence[int]
    ) -> dict[int, str]:
        """The URLs of those rows that the table's own admin would show to this user."""
        if not (ids and self.may_view(request, model)):
            return {}
        owner = self.admin_site.get_model_admin(model)
        if not (hasattr(owner, "row_url") and hasattr(owner, "appeared_at")):
            return {}
        rows = owner.get_queryset(request).using(using).select_related(None)
        rows = rows.only("pKind", "pKey", owner.appeared_at)
        return {pk: owner.row_url(row) for pk, row in rows.in_bulk(ids).items()}

    def render_page(
        self, request: HttpRequest, template: str, **context: object
    ) -> TemplateResponse:
        request.current_app = self.admin_site.name
        shared = _theme_context(self, request)
        if isinstance(context.get("original"), Promise):  # Unfold takes all but a str for a row
            context["original"] = str(context["original"])
        return TemplateResponse(request, f"{TEMPLATES}/{template}.html", shared | context)

    def render_form(
        self, request: HttpRequest, form: BaseForm, **context: object
    ) -> TemplateResponse:
        laid_out, media = _laid_out(self, form), self.media + form.media
        return self.render_page(
            request, "form", form=form, adminform=laid_out, media=media, **context
        )

    # Hooks that actions call

    def to_act_on(self, request: HttpRequest, rows: QuerySet[Model]) -> QuerySet[Model]:
        """The queryset to pass to an action, given the rows that were chosen."""
        return rows

    def first_ids(self, request: HttpRequest, rows: QuerySet[Model], most: int) -> list[object]:
        """The ids of up to so many of the rows that were chosen."""
        return list(rows.values_list("pk", flat=True)[:most])

    def for_list(self, rows: QuerySet[Model]) -> QuerySet[Model]:
        """The rows without the columns that are too large to load for a list."""
        return rows

    def identity(self, row: Model) -> object:
        """A value that is equal for rows which share one entry in the log."""
        return row.pk

    def object_id(self, row: Model) -> str:
        """What stands for the row in its URL and in the log."""
        return str(row.pk)

    def too_late(self, count: int) -> str:
        """The warning that so many of the chosen rows were no longer in the list."""
        note = ngettext(
            "Too late for %d message: it ran first, unless it left this list for another reason. "
            "Nothing was done to it.",
            "Too late for %d messages: they ran first, unless they left this list for another "
            "reason. Nothing was done to them.",
            count,
        )
        return note % count

    def log_keys(self, entry: LogEntry, using: str, changed: Sequence[KindAndKey]) -> None:
        """Record messages that one entry of the log is about, for their own histories."""

    def write_log(
        self,
        request: HttpRequest,
        subject: object,
        text: object,
        *,
        object_id: str | None = None,
        flag: int = CHANGE,
    ) -> LogEntry:
        user_id: Any = request.user.pk
        return LogEntry.objects.create(
            user_id=user_id,
            content_type=get_content_type_for_model(self.model),
            object_id=object_id,
            object_repr=str(subject)[:200],
            action_flag=flag,
            change_message=str(text),
        )


class ReportAdmin(Pages):
    """A single page instead of a model's list, for rows that come from code or from workers."""

    def get_urls(self) -> list[URLPattern]:
        return [self.page_path("", self.changelist_view, "changelist")]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def changelist_view(
        self, request: HttpRequest, extra_context: Context | None = None
    ) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        may_change = self.has_change_permission(request)
        if request.method == "POST":
            require(may_change)
            self.act(request, request.POST.get("action", ""))
            return HttpResponseRedirect(request.get_full_path())
        context = {"title": capfirst(self.opts.verbose_name_plural), "may_change": may_change}
        return self.report(request, context | (extra_context or {}))

    def report(self, request: HttpRequest, context: Context) -> HttpResponse:
        """Draw the page."""
        raise NotImplementedError

    def act(self, request: HttpRequest, action: str) -> None:
        """Handle a POST from one of the page's buttons."""
        raise NotImplementedError


def _theme_context(model_admin: Pages, request: HttpRequest) -> Context:
    """The variables that a theme expects, as Django gives its change form and change list."""
    opts = model_admin.opts
    return {
        **model_admin.admin_site.each_context(request),
        "opts": opts,
        "app_label": opts.app_label,
        "media": model_admin.media,
        "subtitle": None,
        "preserved_filters": model_admin.get_preserved_filters(request),
        "has_view_permission": model_admin.has_view_or_change_permission(request),
        # The pages have their own buttons, so a theme is to draw none.
        **dict.fromkeys(("has_add_permission", "has_change_permission"), False),
        **dict.fromkeys(("has_delete_permission", "has_editable_inline_admin_formsets"), False),
        **dict.fromkeys(("add", "change", "is_popup", "save_as", "save_on_top"), False),
        "is_popup_var": IS_POPUP_VAR,
        "to_field_var": TO_FIELD_VAR,
        "adminform": _laid_out(model_admin, forms.Form()),
        "inline_admin_formsets": [],
        "errors": [],
        "cl": {"opts": opts, "model": model_admin.model, "model_admin": model_admin},
        # Without it Django adds an inline style, which `default-src 'self'` refuses.
        "actions_on_top": True,
    }


def _laid_out(model_admin: Pages, form: forms.BaseForm) -> helpers.AdminForm:
    fieldsets: Any = [(None, {"fields": [field.name for field in form.visible_fields()]})]
    return helpers.AdminForm(form, fieldsets, {}, model_admin=model_admin)  # type: ignore[arg-type]
