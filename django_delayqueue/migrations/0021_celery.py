from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0020_worker_processes"),
    ]

    operations = [
        migrations.CreateModel(
            name="CeleryBinding",
            fields=[
                (
                    "id",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("queue", django_delayqueue.models.fields.ExactCharField(max_length=255)),
                ("exchange", django_delayqueue.models.fields.ExactCharField(max_length=255)),
                ("pattern", django_delayqueue.models.fields.ExactCharField(max_length=600)),
                (
                    "mailbox",
                    django_delayqueue.models.fields.ExactCharField(max_length=32, null=True),
                ),
                ("expiresAt", django_delayqueue.models.fields.EpochField(null=True)),
            ],
            options={
                "db_table": "delayed_queue_celery_binding",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["exchange", "queue"], name="delayed_queue_celery_route")
                ],
            },
        ),
        migrations.CreateModel(
            name="CeleryMail",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("mailbox", django_delayqueue.models.fields.ExactCharField(max_length=32)),
                ("message", django_delayqueue.models.fields.PayloadField()),
                ("expiresAt", django_delayqueue.models.fields.EpochField()),
            ],
            options={
                "db_table": "delayed_queue_celery_mail",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["mailbox", "id"], name="delayed_queue_celery_mailbox")
                ],
            },
        ),
        migrations.CreateModel(
            name="CeleryRevocation",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("subject", django_delayqueue.models.fields.ExactCharField(max_length=32)),
                ("revokedAt", django_delayqueue.models.fields.EpochField()),
            ],
            options={
                "db_table": "delayed_queue_celery_revocation",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["subject"], name="delayed_queue_celery_revoked"),
                    models.Index(fields=["revokedAt"], name="delayed_queue_celery_age"),
                ],
            },
        ),
    ]
