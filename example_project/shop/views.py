from uuid import uuid4

from django import forms
from django.conf import settings
from django.db import transaction
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST
from workflows.queues import reservations

from django_delayqueue.models import DelayedMessage

from .models import PRICES, Order, Product
from .queues import confirmations, digests, reminders, webhooks


class OrderForm(forms.ModelForm):
    form_id = forms.UUIDField(initial=uuid4, required=False, widget=forms.HiddenInput)

    class Meta:
        model = Order
        fields = ["product", "email"]

    def clean_form_id(self):
        return self.cleaned_data["form_id"] or uuid4()


@never_cache  # or going back to order the same again would bring up the used form
def place_order(request):
    form = OrderForm(request.POST or None)
    if not form.is_valid():
        return render(request, "shop/place_order.html", {"form": form})
    total = PRICES[form.cleaned_data["product"]]
    # The order and its messages commit together, or none of them does.
    with transaction.atomic():
        order, is_new = Order.objects.get_or_create(**form.cleaned_data, defaults={"total": total})
        if not is_new:  # a double click
            return redirect(order)
        order.log("Placed")
        confirmations.offer({"order": order.pk}, key=order.key)
        reminders.offer({"order": order.pk}, key=order.key, delay=settings.REMINDER_DELAY)
        if order.product == Product.SAMOVAR:
            reservations.offer({"order": order.pk}, key=order.key)
    return redirect(order)


@require_POST
def pay(request, pk):
    with transaction.atomic():
        order = get_object_or_404(Order.objects.select_for_update(), pk=pk)
        if not order.paid_at:
            order.paid_at = timezone.now()
            order.save()
            order.log("Paid, and the reminder dropped" if reminders.drop(order.key) else "Paid")
            sale = {"order": order.pk, "product": order.product}
            webhooks.offer(sale, key=order.key, group=order.warehouse)
            digests.offer(sale, key=order.key, group=order.warehouse)
            reservations.send_event(order.key, "paid", {"total": str(order.total)})
    return redirect(order)


def show_order(request, pk):
    order = get_object_or_404(Order, pk=pk)
    reminder = DelayedMessage.objects.in_queue(reminders).filter(pKey=order.key)
    # `scheduledAt` is a due time only in these states. A held message has none, and for a running
    # one it is the end of its lease.
    waiting = reminder.due() | reminder.scheduled() | reminder.retrying()
    context = {"order": order, "reminder": waiting.first()}
    return render(request, "shop/order.html", context)
