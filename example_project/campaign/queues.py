"""Vouchers, which are scheduled in bulk from a file: see `example_project/run pipeline`."""

from datetime import timedelta

from django.core.mail import send_mail

from django_delayqueue import Fail, Queue

vouchers = Queue("vouchers", keep=timedelta(days=7))


@vouchers.handler
def send_voucher(message):
    email, voucher = message.payload["email"], message.payload["voucher"]
    if not email:
        raise Fail("The customer has no address.")
    send_mail(f"{voucher['percent']}% off a {voucher['product']}", "Until Sunday.", None, [email])
