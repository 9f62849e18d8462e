from django import forms
from django.conf import settings
from django.db import transaction
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST
from workflows.queues import reservations

from .models import PRICES, Order, Product
from .queues import confirmations, digests, reminders, webhooks


class OrderForm(forms.ModelForm):
    class Meta:
        model = Order
        fields = ["product", "email"]


def place_order(request):
    form = OrderForm(request.POST or None)
    if not form.is_valid():
        return render(request, "shop/place_order.html", {"form": form})
    form.instance.total = PRICES[form.instance.product]
    # The order and its messages commit together, or none of them does.
    with transaction.atomic():
        order = form.save()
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
    context = {"order": order, "reminder": reminders.read(order.key)}
    return render(request, "shop/order.html", context)
