"""What a theme's templates expect of any ModelAdmin, for pages that are no list or model form."""

from typing import Any

from django import forms
from django.apps import apps
from django.contrib.admin import helpers
from django.contrib.admin.options import IS_POPUP_VAR, TO_FIELD_VAR
from django.http import HttpRequest
from django.utils.module_loading import import_string


def page_context(model_admin: Any, request: HttpRequest) -> dict[str, Any]:
    """The names that Django's change form and change list are drawn with."""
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
        "adminform": admin_form(model_admin, forms.Form()),
        "inline_admin_formsets": [],
        "errors": [],
        "cl": {"opts": opts, "model": model_admin.model, "model_admin": model_admin},
        # Without it Django adds an inline style, which `default-src 'self'` refuses.
        "actions_on_top": True,
    }


def admin_form(model_admin: Any, form: forms.BaseForm) -> helpers.AdminForm:
    fieldsets: Any = [(None, {"fields": [field.name for field in form.visible_fields()]})]
    return helpers.AdminForm(form, fieldsets, {}, model_admin=model_admin)  # type: ignore[arg-type]


def action_form() -> Any:
    """Unfold shows the button that runs an action only beside a list of its own."""
    has_own = apps.is_installed("unfold")
    return import_string("unfold.forms.ActionForm") if has_own else helpers.ActionForm
