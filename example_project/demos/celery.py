"""Celery's own worker, with the shop's database as its broker."""

from demos._stage import Stage

EXTRAS = ["celery"]


def tell(stage):
    from config.celery import app
    from django.db import transaction
    from shop.celery_tasks import print_label

    from django_delayqueue.models import ArchivedMessage, DelayedMessage

    with transaction.atomic():
        print_label.delay("Leipzig")
        transaction.set_rollback(True)
    print(
        f"A task was sent in a transaction that rolled back: {DelayedMessage.objects.count()} wait."
    )

    with transaction.atomic():
        print_label.delay("Hamburg")
        print_label.delay("")
        next_week = print_label.apply_async(["Bremen"], countdown=7 * 86_400)
    print(f"Three were sent in one that committed: {DelayedMessage.objects.count()} wait.")

    app.control.revoke(next_week.id)
    print("The one for next week is revoked, before any worker is up. Now one starts.")
    stage.start("celery", "--app", "config.celery", "worker", "--concurrency", "2")
    stage.wait_until(lambda: not DelayedMessage.objects.exists(), "the tasks to finish")
    for task in ArchivedMessage.objects.order_by("outcome"):
        arguments = task.decoded_payload["headers"]["argsrepr"]
        print(f"In the admin, {arguments} is {task.outcome}. {task.errorSummary or ''}".strip())


if __name__ == "__main__":
    with Stage() as stage:
        tell(stage)
