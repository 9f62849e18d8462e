import django.db.models.deletion
from django.db import migrations, models

import django_delayqueue.models.fields
import django_delayqueue.models.indexes


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Effect",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.CharField(max_length=200)),
            ],
        ),
        migrations.CreateModel(
            name="OwnMessage",
            fields=[
                (
                    "priority",
                    models.SmallIntegerField(db_default=0, default=0, verbose_name="priority"),
                ),
                (
                    "lockOwner",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, max_length=200, null=True, verbose_name="holder"
                    ),
                ),
                (
                    "attemptCount",
                    models.IntegerField(db_default=0, default=0, verbose_name="attempts"),
                ),
                (
                    "lapseCount",
                    models.IntegerField(db_default=0, default=0, verbose_name="lapsed leases"),
                ),
                (
                    "failureCount",
                    models.IntegerField(db_default=0, default=0, verbose_name="failures"),
                ),
                (
                    "lastAttemptAt",
                    django_delayqueue.models.fields.EpochField(
                        blank=True, null=True, verbose_name="last attempt"
                    ),
                ),
                (
                    "lastError",
                    django_delayqueue.models.fields.UnicodeTextField(
                        blank=True, null=True, verbose_name="last error"
                    ),
                ),
                (
                    "scheduledAt",
                    django_delayqueue.models.fields.EpochField(
                        blank=True, null=True, verbose_name="due"
                    ),
                ),
                (
                    "lockUuid",
                    models.CharField(blank=True, max_length=36, null=True, verbose_name="lock"),
                ),
                (
                    "pKey",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=200, verbose_name="key"
                    ),
                ),
                (
                    "pKind",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=100, verbose_name="kind"
                    ),
                ),
                ("payload", django_delayqueue.models.fields.PayloadField(verbose_name="payload")),
                (
                    "payloadIsJson",
                    models.BooleanField(
                        db_default=False, default=False, verbose_name="payload is JSON"
                    ),
                ),
                (
                    "scheduledAtInitially",
                    django_delayqueue.models.fields.EpochField(verbose_name="first due"),
                ),
                ("createdAt", django_delayqueue.models.fields.EpochField(verbose_name="offered")),
                ("headers", models.JSONField(blank=True, null=True, verbose_name="headers")),
                (
                    "expiresAt",
                    django_delayqueue.models.fields.EpochField(
                        blank=True, null=True, verbose_name="expires"
                    ),
                ),
                (
                    "replyTo",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, max_length=100, null=True, verbose_name="reply queue"
                    ),
                ),
                ("progress", models.JSONField(blank=True, null=True, verbose_name="progress")),
                ("trail", models.JSONField(blank=True, null=True, verbose_name="trail")),
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("region", models.CharField(default="", max_length=20)),
                (
                    "effect",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, to="testapp.effect"
                    ),
                ),
            ],
            options={
                "abstract": False,
                "indexes": [
                    models.Index(
                        fields=["pKind", "priority", "scheduledAt", "id"],
                        name="testapp_own_pKind_0eec8a_idx",
                    ),
                    django_delayqueue.models.indexes.SparseIndex(
                        fields=["expiresAt"], name="testapp_own_expires_65f363_idx"
                    ),
                ],
                "constraints": [
                    django_delayqueue.models.indexes.KeyConstraint(
                        fields=("pKind", "pKey"), name="testapp_ownmessage_key"
                    )
                ],
            },
        ),
    ]
