import django.db.models.deletion
from django.db import migrations, models

import django_delayqueue.models.fields
import django_delayqueue.models.indexes


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("shop", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="CreditNote",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "priority",
                    models.SmallIntegerField(
                        db_default=0, default=0, editable=False, verbose_name="priority"
                    ),
                ),
                (
                    "lockOwner",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, editable=False, max_length=200, null=True, verbose_name="holder"
                    ),
                ),
                (
                    "attemptCount",
                    models.IntegerField(
                        db_default=0, default=0, editable=False, verbose_name="attempts"
                    ),
                ),
                (
                    "lapseCount",
                    models.IntegerField(
                        db_default=0, default=0, editable=False, verbose_name="lapsed leases"
                    ),
                ),
                (
                    "failureCount",
                    models.IntegerField(
                        db_default=0, default=0, editable=False, verbose_name="failures"
                    ),
                ),
                (
                    "lastAttemptAt",
                    django_delayqueue.models.fields.EpochField(
                        blank=True, editable=False, null=True, verbose_name="last attempt"
                    ),
                ),
                (
                    "lastError",
                    django_delayqueue.models.fields.UnicodeTextField(
                        blank=True, editable=False, null=True, verbose_name="last error"
                    ),
                ),
                (
                    "scheduledAt",
                    django_delayqueue.models.fields.EpochField(
                        blank=True, editable=False, null=True, verbose_name="due"
                    ),
                ),
                (
                    "lockUuid",
                    models.CharField(
                        blank=True, editable=False, max_length=36, null=True, verbose_name="lock"
                    ),
                ),
                (
                    "lastOutcome",
                    models.CharField(
                        choices=[
                            ("unattempted", "not attempted"),
                            ("succeeded", "succeeded"),
                            ("failed", "failed"),
                        ],
                        db_default="unattempted",
                        default="unattempted",
                        editable=False,
                        max_length=16,
                        verbose_name="last outcome",
                    ),
                ),
                (
                    "order",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, to="shop.order"
                    ),
                ),
            ],
            options={
                "abstract": False,
                "indexes": [
                    models.Index(
                        fields=["priority", "scheduledAt"], name="refunds_cre_priorit_38911a_idx"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="RefundRequest",
            fields=[
                (
                    "priority",
                    models.SmallIntegerField(
                        db_default=0, default=0, editable=False, verbose_name="priority"
                    ),
                ),
                (
                    "lockOwner",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, editable=False, max_length=200, null=True, verbose_name="holder"
                    ),
                ),
                (
                    "attemptCount",
                    models.IntegerField(
                        db_default=0, default=0, editable=False, verbose_name="attempts"
                    ),
                ),
                (
                    "lapseCount",
                    models.IntegerField(
                        db_default=0, default=0, editable=False, verbose_name="lapsed leases"
                    ),
                ),
                (
                    "failureCount",
                    models.IntegerField(
                        db_default=0, default=0, editable=False, verbose_name="failures"
                    ),
                ),
                (
                    "lastAttemptAt",
                    django_delayqueue.models.fields.EpochField(
                        blank=True, editable=False, null=True, verbose_name="last attempt"
                    ),
                ),
                (
                    "lastError",
                    django_delayqueue.models.fields.UnicodeTextField(
                        blank=True, editable=False, null=True, verbose_name="last error"
                    ),
                ),
                (
                    "scheduledAt",
                    django_delayqueue.models.fields.EpochField(
                        blank=True, editable=False, null=True, verbose_name="due"
                    ),
                ),
                (
                    "lockUuid",
                    models.CharField(
                        blank=True, editable=False, max_length=36, null=True, verbose_name="lock"
                    ),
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
                (
                    "order",
                    models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to="shop.order"),
                ),
            ],
            options={
                "abstract": False,
                "indexes": [
                    django_delayqueue.models.indexes.PollIndex(
                        fields=["pKind", "priority", "scheduledAt", "id"],
                        name="refunds_ref_pKind_039cb7_idx",
                    ),
                    django_delayqueue.models.indexes.SparseIndex(
                        fields=["expiresAt"], name="refunds_ref_expires_d27bc8_idx"
                    ),
                ],
                "constraints": [
                    django_delayqueue.models.indexes.KeyConstraint(
                        fields=("pKind", "pKey"), name="refunds_refundrequest_key"
                    )
                ],
            },
        ),
    ]
