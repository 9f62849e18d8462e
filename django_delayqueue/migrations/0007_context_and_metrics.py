from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0006_tune_steps"),
    ]

    operations = [
        migrations.AddField(
            model_name="archivedmessage",
            name="context",
            field=models.JSONField(blank=True, editable=False, null=True, verbose_name="context"),
        ),
        migrations.AddField(
            model_name="delayedmessage",
            name="context",
            field=models.JSONField(blank=True, editable=False, null=True, verbose_name="context"),
        ),
        migrations.CreateModel(
            name="QueueMetric",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("period", models.IntegerField()),
                ("startsAt", django_delayqueue.models.fields.EpochField()),
                ("queue", django_delayqueue.models.fields.ExactCharField(max_length=100)),
                ("succeeded", models.BigIntegerField(default=0)),
                ("retried", models.BigIntegerField(default=0)),
                ("failed", models.BigIntegerField(default=0)),
                ("postponed", models.BigIntegerField(default=0)),
                ("expired", models.BigIntegerField(default=0)),
                ("growth", models.BigIntegerField(default=0)),
                ("lateness", models.JSONField(null=True)),
                ("runTime", models.JSONField(null=True)),
                ("backlog", models.BigIntegerField(null=True)),
                ("sampledAt", django_delayqueue.models.fields.EpochField(null=True)),
            ],
            options={
                "db_table": "delayed_queue_metric",
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("period", "startsAt", "queue"), name="delayed_queue_metric_key"
                    )
                ],
            },
        ),
    ]
