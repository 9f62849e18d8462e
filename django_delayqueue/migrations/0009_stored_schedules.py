from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0008_submissions"),
    ]

    operations = [
        migrations.CreateModel(
            name="StoredSchedule",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "queue",
                    django_delayqueue.models.fields.QueueNameField(
                        blank=True, max_length=100, verbose_name="queue"
                    ),
                ),
                (
                    "name",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=100, verbose_name="name"
                    ),
                ),
                (
                    "task",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, default="", max_length=255, verbose_name="task"
                    ),
                ),
                (
                    "payload",
                    django_delayqueue.models.fields.JSONValueField(
                        blank=True, null=True, verbose_name="payload"
                    ),
                ),
                ("priority", models.SmallIntegerField(default=0, verbose_name="priority")),
                (
                    "group",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, default="", max_length=200, verbose_name="group"
                    ),
                ),
                (
                    "cron",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, default="", max_length=500, verbose_name="cron expression"
                    ),
                ),
                ("every", models.DurationField(blank=True, null=True, verbose_name="every")),
                (
                    "tz",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, default="", max_length=100, verbose_name="time zone"
                    ),
                ),
                ("starts_at", models.DateTimeField(blank=True, null=True, verbose_name="starts")),
                ("ends_at", models.DateTimeField(blank=True, null=True, verbose_name="ends")),
                (
                    "missed",
                    models.CharField(
                        choices=[
                            ("latest", "Make up for the latest missed run"),
                            ("all", "Make up for every missed run"),
                            ("skip", "Skip the missed runs"),
                        ],
                        default="latest",
                        max_length=10,
                        verbose_name="after downtime",
                    ),
                ),
                ("enabled", models.BooleanField(default=True, verbose_name="enabled")),
                (
                    "next_run_at",
                    django_delayqueue.models.fields.EpochField(
                        editable=False, null=True, serialize=False, verbose_name="next run"
                    ),
                ),
                (
                    "last_run_at",
                    django_delayqueue.models.fields.EpochField(
                        editable=False, null=True, serialize=False, verbose_name="last run"
                    ),
                ),
                (
                    "error",
                    django_delayqueue.models.fields.UnicodeTextField(
                        default="", editable=False, serialize=False, verbose_name="error"
                    ),
                ),
                ("mark", models.BigIntegerField(editable=False, null=True, serialize=False)),
                (
                    "look_at",
                    django_delayqueue.models.fields.EpochField(
                        default=0, editable=False, null=True, serialize=False
                    ),
                ),
            ],
            options={
                "verbose_name": "stored schedule",
                "verbose_name_plural": "stored schedules",
                "db_table": "delayed_queue_stored_schedule",
                "indexes": [
                    models.Index(fields=["queue", "look_at"], name="delayed_queue_stored_due")
                ],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("name", "queue"), name="delayed_queue_stored_name"
                    )
                ],
            },
        ),
    ]
