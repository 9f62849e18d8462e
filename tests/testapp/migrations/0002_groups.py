import django.db.models.deletion
from django.db import migrations, models

import django_delayqueue.models.fields
import django_delayqueue.models.indexes


class Migration(migrations.Migration):
    dependencies = [
        ("testapp", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Lesson",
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
                ("group", models.IntegerField(default=0)),
            ],
            options={
                "abstract": False,
                "indexes": [
                    django_delayqueue.models.indexes.PollIndex(
                        fields=["pKind", "priority", "scheduledAt", "id"],
                        name="testapp_les_pKind_8214a0_idx",
                    ),
                    django_delayqueue.models.indexes.SparseIndex(
                        fields=["expiresAt"], name="testapp_les_expires_f377d3_idx"
                    ),
                ],
                "constraints": [
                    django_delayqueue.models.indexes.KeyConstraint(
                        fields=("pKind", "pKey"), name="testapp_lesson_key"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="GroupedMessage",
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
                    "group",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, max_length=200, null=True, verbose_name="group"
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
                    "groupPosition",
                    models.BigIntegerField(blank=True, db_default=0, editable=False, null=True),
                ),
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
                        name="testapp_gro_pKind_4f05a0_idx",
                    ),
                    django_delayqueue.models.indexes.SparseIndex(
                        fields=["expiresAt"], name="testapp_gro_expires_70d779_idx"
                    ),
                    django_delayqueue.models.indexes.GroupIndex(
                        fields=["pKind", "group", "groupPosition", "id"],
                        name="testapp_gro_pKind_1616e1_idx",
                    ),
                ],
                "constraints": [
                    django_delayqueue.models.indexes.KeyConstraint(
                        fields=("pKind", "pKey"), name="testapp_groupedmessage_key"
                    )
                ],
            },
        ),
    ]
