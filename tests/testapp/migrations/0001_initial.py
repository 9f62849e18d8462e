import uuid

import django.db.models.deletion
import django.db.models.functions.datetime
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
            name="Invoice",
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
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("number", models.IntegerField(default=0)),
            ],
            options={
                "ordering": ["number"],
                "indexes": [
                    models.Index(
                        fields=["priority", "scheduledAt"], name="testapp_inv_priorit_f7d1ae_idx"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Delivery",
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
                ("amount", models.DecimalField(decimal_places=2, default=0, max_digits=6)),
                ("scan", models.BinaryField(null=True)),
                ("notes", models.JSONField(null=True)),
                ("label", models.CharField(db_default="plain", max_length=5)),
                ("token", models.UUIDField(default=uuid.uuid4, unique=True)),
                ("made", models.DateTimeField(auto_now_add=True)),
                ("changed", models.DateTimeField(auto_now=True)),
                (
                    "stamped",
                    models.DateTimeField(db_default=django.db.models.functions.datetime.Now()),
                ),
                (
                    "effect",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, to="testapp.effect"
                    ),
                ),
            ],
            options={
                "abstract": False,
                "indexes": [
                    django_delayqueue.models.indexes.PollIndex(
                        fields=["pKind", "priority", "scheduledAt", "id"],
                        name="testapp_del_pKind_898636_idx",
                    ),
                    django_delayqueue.models.indexes.SparseIndex(
                        fields=["expiresAt"], name="testapp_del_expires_6326f3_idx"
                    ),
                ],
                "constraints": [
                    django_delayqueue.models.indexes.KeyConstraint(
                        fields=("pKind", "pKey"), name="testapp_delivery_key"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="OwnMessage",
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
                    django_delayqueue.models.indexes.PollIndex(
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
