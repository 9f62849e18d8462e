from django.contrib import admin

from .models import Event, Order


class EventInline(admin.TabularInline):
    model = Event
    readonly_fields = ["at", "text"]
    extra = 0


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    list_display = ["__str__", "email", "product", "total", "placed_at", "paid_at"]
    inlines = [EventInline]
