from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0011_campaigns"),
    ]

    operations = [
        migrations.CreateModel(
            name="QueueForecast",
            fields=[
                (
                    "queue",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=100, primary_key=True, serialize=False
                    ),
                ),
                ("computedAt", django_delayqueue.models.fields.EpochField()),
                ("endsAt", django_delayqueue.models.fields.EpochField()),
                ("threads", models.BigIntegerField()),
                ("within", models.BigIntegerField()),
                ("isAsync", models.BooleanField(default=False)),
                ("isPaused", models.BooleanField(default=False)),
                (
                    "source",
                    models.CharField(
                        choices=[("history", "History"), ("metrics", "Metrics")],
                        max_length=10,
                        null=True,
                    ),
                ),
                ("runTime", models.FloatField(null=True)),
                ("attempts", models.FloatField(null=True)),
                ("backlog", models.BigIntegerField(default=0)),
                ("figures", models.JSONField(default=list)),
            ],
            options={
                "db_table": "delayed_queue_forecast",
                "default_permissions": (),
            },
        ),
    ]
