"""The refund desk, as customers and clerks use it."""

from django.contrib.auth.models import User
from django.core import mail
from django.test import Client, TestCase
from django.urls import reverse
from shop.tests import Shopper

from django_delayqueue.testing import drain

from .models import RefundRequest
from .queues import bookkeeping, credit_notes, parcel_checks, requests, second_opinions


class Clerk(Client):
    def __init__(self, name):
        super().__init__()
        self.user = User.objects.create_user(name, is_staff=True)
        self.force_login(self.user)

    def press(self, button, *arguments, **form):
        """Returns what the desk then says."""
        desk = self.post(reverse(button, args=arguments), form, follow=True)
        return [str(message) for message in desk.context["messages"]]

    def decide(self, decision):
        item = RefundRequest.objects.owned_by(self.user.username).get()
        return self.press("decide-refund", item.order_id, receipt=item.receipt, decision=decision)

    def take_and_decide(self, decision):
        assert self.press("take-refund")[0].endswith("is yours.")
        assert "no longer yours" not in self.decide(decision)[0]


class DeskTests(Shopper, TestCase):
    def setUp(self):
        self.clerk, self.manager = Clerk("clerk"), Clerk("manager")
        self.order = self.buy("kettle")
        self.ask()

    def ask(self):
        self.client.post(reverse("ask-for-refund", args=[self.order.pk]), {"reason": "Dented"})

    def history(self):
        return [event.text for event in self.order.events.filter(text__startswith="Refund")]

    def test_asking_again_adds_no_request_at_any_stage(self):
        self.ask()
        self.clerk.take_and_decide("second opinion")
        self.ask()
        assert RefundRequest.objects.count() == 1
        self.manager.take_and_decide("approve")
        self.ask()  # before a worker has done anything about the approval
        assert not RefundRequest.objects.exists()
        assert self.history() == ["Refund requested", "Refund approved by manager"]

    def test_a_double_click_takes_one_and_confirms_an_approval(self):
        first, self.order = self.order, self.buy("teapot")
        self.ask()
        page = self.clerk.get(reverse("refund-desk")).context["page"]
        for _ in range(2):
            assert self.clerk.press("take-refund", page=page) == [f"{first} is yours."]
        receipt = RefundRequest.objects.owned_by("clerk").get().receipt
        form = {"page": page, "receipt": receipt, "decision": "approve"}
        for _ in range(2):
            answer = self.clerk.press("decide-refund", first.pk, **form)
            assert answer == [f"{first} is approved for a refund."]

    def test_two_approvals_make_one_refund(self):
        self.clerk.take_and_decide("approve")
        drain(bookkeeping, credit_notes)
        requests.offer({"order": self.order.pk}, fields={"order": self.order})  # as an admin may
        self.manager.take_and_decide("approve")
        drain(bookkeeping, credit_notes)
        assert [message.subject for message in mail.outbox] == [f"Credit note for {self.order}"]

    def test_a_customer_who_was_declined_may_ask_again(self):
        self.clerk.take_and_decide("decline")
        self.ask()
        assert self.history()[1:] == ["Refund declined by clerk", "Refund requested"]

    def test_a_clerk_cannot_give_their_own_second_opinion(self):
        self.clerk.take_and_decide("second opinion")
        self.manager.take_and_decide("second opinion")  # no way to become the one who asked
        item = RefundRequest.objects.get()
        self.assertNotContains(self.clerk.get(reverse("refund-desk")), ">Take</button>")
        assert self.clerk.press("take-refund") == ["Nothing is waiting for you."]
        assert "a colleague must give it" in self.clerk.press("take-refund", item.pk)[0]

        assert self.manager.press("take-refund", item.pk) == [f"{self.order} is yours."]
        theirs = {"receipt": RefundRequest.objects.get().receipt, "decision": "approve"}
        assert "no longer yours" in self.clerk.press("decide-refund", self.order.pk, **theirs)[0]
        assert self.history() == ["Refund requested"]

    def test_the_desk_says_when_a_queue_is_paused(self):
        item = RefundRequest.objects.get()
        requests.pause()
        reason = ["Nothing can be taken from refunds while paused."]
        assert self.clerk.press("take-refund") == reason
        assert self.clerk.press("take-refund", item.pk) == reason

        requests.resume()
        second_opinions.pause()
        parcel_checks.pause()
        assert self.clerk.press("take-refund") == [f"{self.order} is yours."]
        assert "parcel-checks is paused" in self.clerk.press("check-parcel", self.order.pk)[0]

    def test_a_request_is_gone_only_for_those_who_do_not_have_it(self):
        item = RefundRequest.objects.get()
        assert self.clerk.press("take-refund", item.pk) == [f"{self.order} is yours."]
        assert self.clerk.press("take-refund", item.pk) == [f"{self.order} is yours."]
        assert self.manager.press("take-refund", item.pk) == ["That is no longer there to take."]

    def test_signing_in_again_leads_back_to_the_desk(self):
        self.clerk.user.set_password("secret")
        self.clerk.user.save()
        item, order = RefundRequest.objects.get(), self.order
        for button in [
            reverse("take-refund"),
            reverse("take-refund", args=[item.pk]),
            reverse("decide-refund", args=[order.pk]),
            reverse("check-parcel", args=[order.pk]),
        ]:
            self.clerk.logout()
            login = self.clerk.post(button).url
            desk = self.clerk.post(login, {"username": "clerk", "password": "secret"}, follow=True)
            self.assertContains(desk, "Please press the button again.")
        assert RefundRequest.objects.unassigned().count() == 1
