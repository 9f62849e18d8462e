from django.db import migrations, models

from django_delayqueue.models.fields import EpochField, ExactCharField
from django_delayqueue.models.indexes import SparseIndex


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0017_periods_from_their_start"),
    ]

    operations = [
        migrations.CreateModel(
            name="PipelineMark",
            fields=[
                (
                    "name",
                    ExactCharField(max_length=120, primary_key=True, serialize=False),
                ),
                ("at", EpochField()),
            ],
            options={
                "db_table": "delayed_queue_mark",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="BulkWrite",
            fields=[
                (
                    "id",
                    ExactCharField(max_length=64, primary_key=True, serialize=False),
                ),
                ("pKind", ExactCharField(max_length=100)),
                ("model", models.CharField(max_length=255)),
                (
                    "campaign",
                    ExactCharField(max_length=200, null=True),
                ),
                ("terms", models.JSONField()),
                ("steering", models.CharField(default="", max_length=6)),
                ("revision", models.IntegerField(default=0)),
                ("isFinished", models.BooleanField(default=False)),
                ("counts", models.JSONField(default=dict)),
                ("createdAt", EpochField()),
                ("lookAt", EpochField()),
            ],
            options={
                "db_table": "delayed_queue_write",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["lookAt"], name="delayed_queue_write_look"),
                    models.Index(
                        fields=["pKind", "isFinished", "createdAt"], name="delayed_queue_write_kind"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="KeyMemory",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("queue", ExactCharField(max_length=100)),
                ("campaign", ExactCharField(max_length=200)),
                ("isCancelList", models.BooleanField()),
                ("isHeld", models.BooleanField(default=False)),
            ],
            options={
                "db_table": "delayed_queue_memory",
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("queue", "campaign", "isCancelList"),
                        name="delayed_queue_memory_name",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="RememberedKey",
            fields=[
                (
                    "id",
                    ExactCharField(max_length=220, primary_key=True, serialize=False),
                ),
                ("expiresAt", EpochField(null=True)),
            ],
            options={
                "db_table": "delayed_queue_memory_key",
                "default_permissions": (),
                "indexes": [SparseIndex(fields=["expiresAt"], name="delayed_queue_memory_expiry")],
            },
        ),
        migrations.CreateModel(
            name="StagedChunk",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("write", ExactCharField(max_length=64)),
                ("task", ExactCharField(max_length=32)),
                ("isCommitted", models.BooleanField(default=False)),
                ("createdAt", EpochField()),
                ("done", models.IntegerField(default=0)),
                ("keys", models.TextField()),
                ("rest", models.BinaryField()),
            ],
            options={
                "db_table": "delayed_queue_staged",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["write", "task"], name="delayed_queue_staged_write")
                ],
            },
        ),
    ]
