"""A sales report every night. Each worker keeps the schedule installed, and one of them runs it."""

from datetime import timedelta

from django.core.mail import send_mail
from django.db.models import Count, Sum
from django.utils import timezone
from shop.models import Order

from django_delayqueue import Queue

reports = Queue("reports", keep=timedelta(days=30))

# Each day has a report of its own, so after downtime every missed night is made up for.
reports.cron("nightly", "0 2 * * *", payload={"to": "owner@example.com"}, missed="all")


@reports.handler
def mail_sales_report(message):
    # From the tick's own time and not from the clock, so that a late run reports the right day.
    day = timezone.localdate(message.scheduled_at) - timedelta(days=1)
    sales = Order.objects.filter(paid_at__date=day).aggregate(
        orders=Count("pk"), total=Sum("total", default=0)
    )
    body = f"Orders paid: {sales['orders']}. Takings: €{sales['total']:.2f}."
    send_mail(f"Sales on {day}", body, None, [message.payload["to"]])
