"""Import a campaign with Spark, let a worker send it, export the history and show statistics."""

import shlex
import sys
from pathlib import Path

from django.core.management import CommandError, call_command

from demos._stage import Stage

EXTRAS = ["spark"]
CAMPAIGN = Path(__file__).with_name("campaign.csv")


def pipeline(*arguments):
    # In this process, so that both commands share one Spark session.
    arguments = [str(argument) for argument in arguments]
    print(f"\n$ manage.py delayqueue_pipeline {shlex.join(arguments)}", flush=True)
    try:
        call_command("delayqueue_pipeline", *arguments)
    except CommandError as error:
        sys.exit(str(error))


def tell(stage):
    from django_delayqueue.models import DelayedMessage

    columns = "--key", "customer", "--at", "send at", "--tz", "Europe/Berlin"
    pipeline("import", CAMPAIGN, "--queue", "vouchers", *columns)

    print("\n$ manage.py run_delayqueue_worker", flush=True)
    stage.start_worker()
    waiting = DelayedMessage.objects.in_queue("vouchers")
    stage.wait_until(lambda: not waiting.exists(), "the vouchers to be sent")
    print("Every voucher is sent, or a dead letter if its customer has no address.")

    pipeline("run", stage.folder / "history")


if __name__ == "__main__":
    with Stage() as stage:
        tell(stage)
