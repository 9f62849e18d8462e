"""The shop's Celery app, for the demo of that name. Its broker is the shop's database."""

from celery import Celery

import django_delayqueue.celery  # noqa: F401

app = Celery("shop", broker="delayqueue://", include=["shop.celery_tasks"])
