from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0012_forecasts"),
    ]

    operations = [
        migrations.AddField(
            model_name="archivedmessage",
            name="parentKey",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, editable=False, max_length=200, null=True
            ),
        ),
        migrations.AddField(
            model_name="archivedmessage",
            name="parentKind",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, editable=False, max_length=100, null=True
            ),
        ),
        migrations.AddField(
            model_name="archivedmessage",
            name="parentWorkflow",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, editable=False, max_length=32, null=True
            ),
        ),
        migrations.CreateModel(
            name="HourlyBreakdown",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "queue",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=100, verbose_name="queue"
                    ),
                ),
                ("hour", django_delayqueue.models.fields.EpochField(verbose_name="hour")),
                (
                    "dimension",
                    models.CharField(
                        choices=[
                            ("campaign", "campaign"),
                            ("group", "group"),
                            ("parent_queue", "parent's queue"),
                        ],
                        max_length=16,
                        verbose_name="dimension",
                    ),
                ),
                (
                    "name",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=200, verbose_name="name"
                    ),
                ),
                ("succeeded", models.BigIntegerField(default=0, verbose_name="succeeded")),
                ("failed", models.BigIntegerField(default=0, verbose_name="failed")),
                ("cancelled", models.BigIntegerField(default=0, verbose_name="cancelled")),
                ("expired", models.BigIntegerField(default=0, verbose_name="expired")),
                ("retries", models.BigIntegerField(default=0, verbose_name="retries")),
                (
                    "latenessMax",
                    models.BigIntegerField(
                        blank=True, null=True, verbose_name="greatest lateness (ms)"
                    ),
                ),
            ],
            options={
                "db_table": "delayed_queue_breakdown",
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("dimension", "hour", "queue", "name"),
                        name="delayed_queue_breakdown_key",
                    )
                ],
            },
        ),
    ]
