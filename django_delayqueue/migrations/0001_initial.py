from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

import django_delayqueue.models.fields
import django_delayqueue.models.indexes
from django_delayqueue import db


def tune_storage(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    indexes = ["delayed_queue_pkey", "django_delayqueue_delayedmessage_key"]
    server = db.server(schema_editor.connection)
    # Deferred, as the making of the key's index is.
    schema_editor.deferred_sql.extend(server.tuning_sql("delayed_queue", indexes))


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="QueueState",
            fields=[
                (
                    "name",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=100, primary_key=True, serialize=False, verbose_name="name"
                    ),
                ),
                (
                    "paused",
                    models.BooleanField(db_default=False, default=False, verbose_name="paused"),
                ),
            ],
            options={
                "verbose_name": "queue",
                "verbose_name_plural": "queues",
                "db_table": "delayed_queue_state",
            },
        ),
        migrations.CreateModel(
            name="WorkerRecord",
            fields=[
                (
                    "name",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=200, primary_key=True, serialize=False, verbose_name="name"
                    ),
                ),
                (
                    "host",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=200, verbose_name="host"
                    ),
                ),
                ("pid", models.BigIntegerField(verbose_name="process id")),
                ("kinds", models.JSONField(default=list, verbose_name="kinds served")),
                ("schedules", models.JSONField(default=dict, verbose_name="schedules declared")),
                ("startedAt", django_delayqueue.models.fields.EpochField(verbose_name="started")),
                (
                    "heartbeatAt",
                    django_delayqueue.models.fields.EpochField(verbose_name="last heartbeat"),
                ),
            ],
            options={
                "verbose_name": "worker",
                "verbose_name_plural": "workers",
                "db_table": "delayed_queue_worker",
            },
        ),
        migrations.CreateModel(
            name="ArchivedMessage",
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
                    "outcome",
                    models.CharField(
                        choices=[
                            ("succeeded", "succeeded"),
                            ("failed", "failed"),
                            ("cancelled", "cancelled"),
                            ("expired", "expired"),
                        ],
                        max_length=16,
                        verbose_name="outcome",
                    ),
                ),
                (
                    "startedAt",
                    django_delayqueue.models.fields.EpochField(
                        blank=True, null=True, verbose_name="started"
                    ),
                ),
                ("finishedAt", django_delayqueue.models.fields.EpochField(verbose_name="finished")),
                (
                    "result",
                    django_delayqueue.models.fields.ResultField(
                        blank=True, null=True, verbose_name="result"
                    ),
                ),
                (
                    "errorSummary",
                    django_delayqueue.models.fields.ExactCharField(
                        blank=True, max_length=200, null=True, verbose_name="error"
                    ),
                ),
                (
                    "exportedAt",
                    django_delayqueue.models.fields.EpochField(
                        blank=True, null=True, verbose_name="exported"
                    ),
                ),
                (
                    "source",
                    django_delayqueue.models.fields.ResultField(
                        blank=True, null=True, verbose_name="source row"
                    ),
                ),
            ],
            options={
                "verbose_name": "finished message",
                "verbose_name_plural": "finished messages",
                "db_table": "delayed_queue_archive",
                "indexes": [
                    models.Index(fields=["pKind", "pKey"], name="delayed_queue_archive_key"),
                    models.Index(
                        fields=["outcome", "pKind", "finishedAt"],
                        name="delayed_queue_archive_outcome",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="DelayedMessage",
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
            ],
            options={
                "verbose_name": "message",
                "verbose_name_plural": "messages",
                "db_table": "delayed_queue",
                "abstract": False,
                "indexes": [
                    django_delayqueue.models.indexes.PollIndex(
                        fields=["pKind", "priority", "scheduledAt", "id"],
                        name="delayed_que_pKind_24a4e7_idx",
                    ),
                    django_delayqueue.models.indexes.SparseIndex(
                        fields=["expiresAt"], name="delayed_que_expires_a23d50_idx"
                    ),
                ],
                "constraints": [
                    django_delayqueue.models.indexes.KeyConstraint(
                        fields=("pKind", "pKey"), name="django_delayqueue_delayedmessage_key"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="HourlyStatistic",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "queue",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=100, verbose_name="queue"
                    ),
                ),
                ("hour", django_delayqueue.models.fields.EpochField(verbose_name="hour")),
                ("succeeded", models.BigIntegerField(default=0, verbose_name="succeeded")),
                ("failed", models.BigIntegerField(default=0, verbose_name="failed")),
                ("cancelled", models.BigIntegerField(default=0, verbose_name="cancelled")),
                ("expired", models.BigIntegerField(default=0, verbose_name="expired")),
                ("retries", models.BigIntegerField(default=0, verbose_name="retries")),
                (
                    "latenessP50",
                    models.BigIntegerField(
                        blank=True, null=True, verbose_name="median lateness (ms)"
                    ),
                ),
                (
                    "latenessP95",
                    models.BigIntegerField(
                        blank=True, null=True, verbose_name="95th percentile of lateness (ms)"
                    ),
                ),
                (
                    "latenessP99",
                    models.BigIntegerField(
                        blank=True, null=True, verbose_name="99th percentile of lateness (ms)"
                    ),
                ),
                (
                    "runTimeP50",
                    models.BigIntegerField(
                        blank=True, null=True, verbose_name="median run time (ms)"
                    ),
                ),
                (
                    "runTimeP95",
                    models.BigIntegerField(
                        blank=True, null=True, verbose_name="95th percentile of run time (ms)"
                    ),
                ),
                (
                    "runTimeP99",
                    models.BigIntegerField(
                        blank=True, null=True, verbose_name="99th percentile of run time (ms)"
                    ),
                ),
                (
                    "errors",
                    models.JSONField(blank=True, default=list, verbose_name="commonest errors"),
                ),
                (
                    "keepsSuccesses",
                    models.BooleanField(default=True, verbose_name="keeps successes"),
                ),
                ("fingerprint", models.BigIntegerField(default=0, editable=False)),
                ("computedAt", django_delayqueue.models.fields.EpochField(verbose_name="computed")),
            ],
            options={
                "verbose_name": "hourly statistic",
                "verbose_name_plural": "hourly statistics",
                "db_table": "delayed_queue_statistic",
                "constraints": [
                    models.UniqueConstraint(
                        fields=("hour", "queue"), name="delayed_queue_statistic_key"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Permit",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("queue", django_delayqueue.models.fields.ExactCharField(max_length=100)),
                ("holder", django_delayqueue.models.fields.ExactCharField(max_length=250)),
                ("amount", models.IntegerField(default=1)),
                ("expiresAt", django_delayqueue.models.fields.EpochField()),
            ],
            options={
                "db_table": "delayed_queue_permit",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["queue", "holder"], name="delayed_queue_permit_holder")
                ],
            },
        ),
        migrations.CreateModel(
            name="ScheduleState",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "queue",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=100, verbose_name="queue"
                    ),
                ),
                (
                    "name",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=100, verbose_name="name"
                    ),
                ),
                ("kind", django_delayqueue.models.fields.ExactCharField(max_length=100)),
                ("declared", models.BooleanField(default=True)),
                ("paused", models.BooleanField(default=False, verbose_name="paused")),
                ("description", django_delayqueue.models.fields.UnicodeTextField(default="")),
                ("error", django_delayqueue.models.fields.UnicodeTextField(default="")),
                (
                    "configHash",
                    django_delayqueue.models.fields.ExactCharField(default="", max_length=200),
                ),
                ("history", models.JSONField(default=list)),
                ("mark", models.BigIntegerField(null=True)),
                ("resetAt", models.BigIntegerField(null=True)),
                ("offered", models.JSONField(default=list)),
                ("nextRunAt", models.BigIntegerField(null=True)),
                ("lastRunAt", models.BigIntegerField(null=True)),
                ("visitedAt", models.BigIntegerField(null=True)),
                ("revision", models.BigIntegerField(default=0)),
            ],
            options={
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
                "db_table": "delayed_queue_schedule",
                "constraints": [
                    models.UniqueConstraint(
                        fields=("queue", "name"), name="delayed_queue_schedule_name"
                    )
                ],
            },
        ),
        migrations.RunPython(
            tune_storage, migrations.RunPython.noop, hints={"model_name": "delayedmessage"}
        ),
    ]
