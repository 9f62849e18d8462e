"""An ordinary Celery task. Nothing in it knows which broker it has."""

from celery import shared_task


@shared_task(bind=True, max_retries=1, default_retry_delay=0.5)
def print_label(self, address):
    if not address:
        raise self.retry(exc=ValueError("The parcel has no address."))
    return f"A label for {address}"
