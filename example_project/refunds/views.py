from contextlib import suppress
from datetime import timedelta
from functools import wraps
from uuid import uuid4

from django import forms
from django.contrib import messages
from django.contrib.admin.views.decorators import staff_member_required
from django.db import transaction
from django.db.models import Q
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from shop.models import Order

from django_delayqueue import KeyTaken, Queue

from .models import CreditNote, RefundRequest
from .queues import WORKING_DAY, approve, parcel_checks, requests, second_opinions


class RefundForm(forms.Form):
    reason = forms.CharField(max_length=200)


def ask_for_refund(request, pk):
    order = get_object_or_404(Order, pk=pk, paid_at__isnull=False)
    form = RefundForm(request.POST or None)
    if not form.is_valid():
        return render(request, "refunds/ask.html", {"form": form, "order": order})
    with transaction.atomic():
        Order.objects.select_for_update().get(pk=pk)  # so that a double click's halves take turns
        # The key would not do: a request that has moved on to a second opinion has left it free.
        if not (order.refundrequest_set.exists() or CreditNote.objects.filter(order=pk).exists()):
            payload = {"order": order.pk, "reason": form.cleaned_data["reason"]}
            requests.offer(payload, key=order.key, fields={"order": order})
            order.log("Refund requested")
    return redirect(order)


@staff_member_required
def desk(request):
    items = RefundRequest.objects.select_related("order")
    context = {"waiting": items.unassigned()[:50], "mine": items.owned_by(request.user.username)}
    return render(request, "refunds/desk.html", context)


def desk_button(action):
    """Makes a view that does something for a clerk, and then leads back to the desk."""

    @staff_member_required
    @wraps(action)
    def view(request, **arguments):
        if request.method == "POST":
            action(request, **arguments)
        else:  # The login page comes back with a GET, and the form's values are gone.
            messages.warning(request, "Nothing was done. Please press the button again.")
        return redirect("refund-desk")

    return view


@desk_button
def take_next(request):
    clerk, queues = request.user.username, [second_opinions, requests]
    for queue in queues:
        if queue.poll(where=~Q(passed_on_by=clerk), owner=clerk, lease=WORKING_DAY):
            return
    if paused := [queue.name for queue in queues if queue.is_paused()]:
        messages.warning(request, f"Nothing can be taken from {' or '.join(paused)} while paused.")
    else:
        messages.warning(request, "Nothing is waiting for you.")


@desk_button
def take(request, pk):
    clerk, item = request.user.username, RefundRequest.objects.filter(pk=pk).first()
    queue = item and Queue.named(item.queue_name)
    if RefundRequest.objects.owned_by(clerk).filter(pk=pk).exists():  # a double click
        return
    if item is None:
        messages.warning(request, "That is no longer there to take.")
    elif item.passed_on_by == clerk:
        messages.warning(request, "You asked for this second opinion, so a colleague must give it.")
    elif queue.is_paused():
        messages.warning(request, f"Nothing can be taken from {queue.name} while paused.")
    elif not queue.claim(item.pKey, owner=clerk, lease=WORKING_DAY):
        messages.warning(request, "That is no longer there to take.")


@desk_button
def decide(request, pk):
    order, clerk = get_object_or_404(Order, pk=pk), request.user.username
    receipt, decision = request.POST.get("receipt", ""), request.POST.get("decision")
    # Whoever has a receipt can use it, so check that it is this clerk's, and for this order.
    mine = {item.receipt: item for item in RefundRequest.objects.owned_by(clerk).filter(order=pk)}
    if not (receipt in mine and carry_out(decision, mine[receipt], clerk)):
        messages.warning(request, f"{order} is no longer yours.")


@transaction.atomic
def carry_out(decision, item, clerk):
    """The receipt is a fence: if somebody else has the request by now, this returns 0."""
    if decision == "tomorrow":
        return requests.reject(item.receipt, at=timezone.now() + timedelta(days=1))
    if decision == "second opinion" and not item.passed_on_by:
        with suppress(KeyTaken):  # one is waiting there already, so this one is put back
            return requests.move(item.receipt, second_opinions, fields={"passed_on_by": clerk})
    if decision not in ("approve", "decline"):
        return requests.reject(item.receipt)
    was_ours = requests.ack(item.receipt)
    if was_ours and decision == "approve":
        approve(item.order, by=clerk)
    elif was_ours:
        item.order.log(f"Refund declined by {clerk}")
    return was_ours


@desk_button
def check_parcel(request, pk):
    """Ask a worker, and wait for its answer on a queue made for this one question."""
    if parcel_checks.is_paused():
        messages.warning(request, f"Nobody can answer while {parcel_checks.name} is paused.")
        return
    answers = Queue.named(f"parcel-answers/{uuid4()}")
    parcel_checks.offer({"order": pk}, reply_to=answers, expires=30)
    if answer := answers.poll(wait=10):
        answer.ack()
        messages.info(request, "It has shipped." if answer.payload["shipped"] else "Not shipped.")
    else:
        messages.warning(request, "Nobody answered. Is a worker running?")
