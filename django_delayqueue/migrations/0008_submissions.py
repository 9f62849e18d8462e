from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0007_context_and_metrics"),
    ]

    operations = [
        migrations.CreateModel(
            name="Submission",
            fields=[
                (
                    "fingerprint",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=64, primary_key=True, serialize=False
                    ),
                ),
                ("createdAt", django_delayqueue.models.fields.EpochField()),
                ("answer", models.JSONField(null=True)),
            ],
            options={
                "db_table": "delayed_queue_submission",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["createdAt"], name="delayed_queue_submission_age")
                ],
            },
        ),
    ]
