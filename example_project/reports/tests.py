from datetime import timedelta

from django.core import mail
from django.test import TestCase

from django_delayqueue.testing import drain

from .queues import reports


class ReportTests(TestCase):
    def test_each_night_has_a_report_of_its_own(self):
        drain(reports, until=timedelta(days=3))
        assert len({message.subject for message in mail.outbox}) == len(mail.outbox) == 3
