from uuid import uuid4

from django import forms
from django.contrib import admin

from .models import Event, Order


class EventInline(admin.TabularInline):
    model = Event
    readonly_fields = ["at", "text"]
    extra = max_num = 0


class OrderAdminForm(forms.ModelForm):
    token = forms.UUIDField(initial=uuid4, widget=forms.HiddenInput)


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    form = OrderAdminForm
    list_display = ["__str__", "email", "product", "total", "placed_at", "paid_at"]
    # Paying offers messages, and a form that was opened before a payment must not undo it.
    readonly_fields = ["paid_at"]
    inlines = [EventInline]

    def save_model(self, request, order, form, change):
        values = {name: form.cleaned_data[name] for name in ("email", "product", "total")}
        if change:
            order.save(update_fields=values)
        else:  # as in the shop's own form, a double click finds the order that it has just made
            stored, _ = Order.objects.get_or_create(form_id=form.cleaned_data["token"], **values)
            order.pk = stored.pk
