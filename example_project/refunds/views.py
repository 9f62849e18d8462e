from datetime import timedelta
from uuid import uuid4

from django import forms
from django.contrib import messages
from django.contrib.admin.views.decorators import staff_member_required
from django.db import transaction
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST
from shop.models import Order

from django_delayqueue import KeyTaken, Outcome, Queue

from .models import RefundRequest
from .queues import WORKING_DAY, approve, parcel_checks, requests, second_opinions


class RefundForm(forms.Form):
    reason = forms.CharField(max_length=200)


def ask_for_refund(request, pk):
    order = get_object_or_404(Order, pk=pk, paid_at__isnull=False, creditnote=None)
    form = RefundForm(request.POST or None)
    if not form.is_valid():
        return render(request, "refunds/ask.html", {"form": form, "order": order})
    with transaction.atomic():
        payload = {"order": order.pk, "reason": form.cleaned_data["reason"]}
        result = requests.offer(payload, key=order.key, fields={"order": order}, can_update=False)
        if result.outcome is Outcome.CREATED:
            order.log("Refund requested")
    return redirect(order)


@staff_member_required
def desk(request):
    items = RefundRequest.objects.select_related("order")
    context = {"waiting": items.unassigned()[:50], "mine": items.owned_by(request.user.username)}
    return render(request, "refunds/desk.html", context)


@staff_member_required
@require_POST
def take(request, pk=None):
    """The chosen request, or else the next."""
    terms = {"owner": request.user.username, "lease": WORKING_DAY}
    if pk is not None:
        item = RefundRequest.objects.filter(pk=pk).first()
        taken = item and Queue.named(item.queue_name).claim(item.pKey, **terms)
    else:
        taken = second_opinions.poll(**terms) or requests.poll(**terms)
    if not taken:
        messages.warning(request, "That is no longer there to take.")
    return redirect("refund-desk")


@staff_member_required
@require_POST
def decide(request, pk):
    order = get_object_or_404(Order, pk=pk)
    receipt, decision = request.POST.get("receipt", ""), request.POST.get("decision")
    if receipt not in [item.receipt for item in order.refundrequest_set.all()]:
        receipt = []  # stale, or another order's
    # The receipt is a fence: if somebody else has the request by now, nothing below happens.
    with transaction.atomic():
        if decision == "tomorrow":
            held = requests.reject(receipt, at=timezone.now() + timedelta(days=1))
        elif decision == "second opinion":
            try:
                held = requests.move(receipt, second_opinions)
            except KeyTaken:
                held = requests.reject(receipt)
        elif decision == "approve":
            if held := requests.ack(receipt):
                approve(order, by=request.user.username)
        elif decision == "decline":
            if held := requests.ack(receipt):
                order.log(f"Refund declined by {request.user.username}")
        else:
            held = requests.reject(receipt)
    if not held:
        messages.warning(request, f"{order} is no longer yours.")
    return redirect("refund-desk")


@staff_member_required
@require_POST
def check_parcel(request, pk):
    """Ask a worker, and wait for its answer on a queue made for this one question."""
    answers = Queue.named(f"parcel-answers/{uuid4()}")
    parcel_checks.offer({"order": pk}, reply_to=answers, expires=30)
    if answer := answers.poll(wait=10):
        answer.ack()
        messages.info(request, "It has shipped." if answer.payload["shipped"] else "Not shipped.")
    else:
        messages.warning(request, "Nobody answered. Is a worker running?")
    return redirect("refund-desk")
