from contextlib import suppress
from datetime import timedelta
from functools import wraps
from uuid import uuid4

from django import forms
from django.contrib import messages
from django.contrib.admin.views.decorators import staff_member_required
from django.core.exceptions import BadRequest
from django.db import transaction
from django.db.models import Q
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.cache import never_cache
from shop.models import Order

from django_delayqueue import KeyTaken, Queue

from .models import CreditNote, Press, RefundRequest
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


@never_cache  # or going back would bring up buttons that have been used
@staff_member_required
def desk(request):
    items = RefundRequest.objects.select_related("order")
    context = {"waiting": items.unassigned()[:50], "mine": items.owned_by(request.user.username)}
    return render(request, "refunds/desk.html", context | {"page": uuid4()})


def desk_button(action):
    """Makes a view that does something for a clerk, and shows its answer on the desk."""

    @staff_member_required
    @wraps(action)
    def view(request, **arguments):
        if request.method == "POST":
            messages.info(request, action(request, **arguments))
        else:  # The login page comes back with a GET, and the form's values are gone.
            messages.warning(request, "Nothing was done. Please press the button again.")
        return redirect("refund-desk")

    return view


class PressForm(forms.Form):
    page = forms.UUIDField(required=False)
    decision = forms.CharField(required=False, max_length=20)


def once(action):
    """The second half of a double click waits for the first, and gives the same answer."""

    @wraps(action)
    def guarded(request, **arguments):
        form = PressForm(request.POST)
        if not form.is_valid():
            raise BadRequest
        page, decision = form.cleaned_data["page"] or uuid4(), form.cleaned_data["decision"]
        Press.objects.filter(at__lt=timezone.now() - timedelta(days=1)).delete()
        with transaction.atomic():  # The press commits together with what it does to the queues.
            button = f"{request.path[:150]} {decision}"
            press, is_first = Press.objects.get_or_create(page=page, button=button)
            if is_first:
                press.answer = action(request, **arguments)
                press.save()
        return press.answer

    return guarded


@desk_button
@once
def take_next(request):
    clerk, queues = request.user.username, [second_opinions, requests]
    for queue in queues:
        if message := queue.poll(where=~Q(passed_on_by=clerk), owner=clerk, lease=WORKING_DAY):
            return f"{queue.read(message.key).order} is yours."
    if paused := [queue.name for queue in queues if queue.is_paused()]:
        return f"Nothing can be taken from {' or '.join(paused)} while paused."
    return "Nothing is waiting for you."


@desk_button
@once
def take(request, pk):
    clerk, item = request.user.username, RefundRequest.objects.filter(pk=pk).first()
    if item is None:
        return "That is no longer there to take."
    queue = Queue.named(item.queue_name)
    if item.passed_on_by == clerk:
        return "You asked for this second opinion, so a colleague must give it."
    if queue.is_paused():
        return f"Nothing can be taken from {queue.name} while paused."
    is_mine = item.is_running and item.lockOwner == clerk
    if is_mine or queue.claim(item.pKey, owner=clerk, lease=WORKING_DAY):
        return f"{item.order} is yours."
    return "That is no longer there to take."


@desk_button
@once
def decide(request, pk):
    order, clerk = get_object_or_404(Order, pk=pk), request.user.username
    receipt, decision = request.POST.get("receipt", ""), request.POST.get("decision")
    # Whoever has a receipt can use it, so check that it is this clerk's, and for this order.
    mine = {item.receipt: item for item in RefundRequest.objects.owned_by(clerk).filter(order=pk)}
    outcome = receipt in mine and carry_out(decision, mine[receipt], clerk)
    return f"{order} is {outcome or 'no longer yours'}."


def carry_out(decision, item, clerk):
    """Says what was done. The receipt is a fence: if it is somebody else's by now, nothing is."""
    if decision == "tomorrow":
        tomorrow = timezone.now() + timedelta(days=1)
        return requests.reject(item.receipt, at=tomorrow) and "put off until tomorrow"
    if decision == "second opinion" and not item.passed_on_by:
        with suppress(KeyTaken):  # one is waiting there already, so this one is put back
            moved = requests.move(item.receipt, second_opinions, fields={"passed_on_by": clerk})
            return moved and "passed on"
    if decision not in ("approve", "decline"):
        return requests.reject(item.receipt) and "put back"
    if not requests.ack(item.receipt):
        return None
    if decision == "approve":
        approve(item.order, by=clerk)
        return "approved for a refund"
    item.order.log(f"Refund declined by {clerk}")
    return "declined"


@desk_button
def check_parcel(request, pk):
    """Ask a worker, and wait for its answer on a queue made for this one question.

    Not under `once`: no worker would see the question until that transaction had ended.
    """
    if parcel_checks.is_paused():
        return f"Nobody can answer while {parcel_checks.name} is paused."
    answers = Queue.named(f"parcel-answers/{uuid4()}")
    parcel_checks.offer({"order": pk}, reply_to=answers, expires=30)
    if answer := answers.poll(wait=10):
        answer.ack()
        return "It has shipped." if answer.payload["shipped"] else "Not shipped."
    return "Nobody answered. Is a worker running?"
