from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0004_group_index"),
    ]

    operations = [
        migrations.CreateModel(
            name="ChildResult",
            fields=[
                (
                    "key",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=64, primary_key=True, serialize=False
                    ),
                ),
                ("outcome", models.CharField(max_length=16)),
                ("result", django_delayqueue.models.fields.ResultField(null=True)),
            ],
            options={
                "db_table": "delayed_queue_child_result",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Gather",
            fields=[
                ("workflow", django_delayqueue.models.fields.ExactCharField(max_length=32)),
                ("table", django_delayqueue.models.fields.ExactCharField(max_length=200)),
                ("pKind", django_delayqueue.models.fields.ExactCharField(max_length=100)),
                ("pKey", django_delayqueue.models.fields.ExactCharField(max_length=200)),
                (
                    "id",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("queues", django_delayqueue.models.fields.UnicodeTextField()),
                ("depth", models.IntegerField()),
                ("total", models.IntegerField()),
                ("pending", models.IntegerField()),
                ("isFatal", models.BooleanField(default=False)),
            ],
            options={
                "db_table": "delayed_queue_gather",
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="archivedmessage",
            name="workflow",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, editable=False, max_length=32, null=True
            ),
        ),
        migrations.AddField(
            model_name="delayedmessage",
            name="waitsFor",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, editable=False, max_length=250, null=True
            ),
        ),
        migrations.AddField(
            model_name="delayedmessage",
            name="workflow",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, editable=False, max_length=32, null=True
            ),
        ),
        migrations.CreateModel(
            name="Step",
            fields=[
                ("workflow", django_delayqueue.models.fields.ExactCharField(max_length=32)),
                ("table", django_delayqueue.models.fields.ExactCharField(max_length=200)),
                ("pKind", django_delayqueue.models.fields.ExactCharField(max_length=100)),
                ("pKey", django_delayqueue.models.fields.ExactCharField(max_length=200)),
                (
                    "id",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("sort", models.CharField(max_length=10)),
                ("name", django_delayqueue.models.fields.ExactCharField(max_length=200)),
                ("occurrence", models.IntegerField()),
                ("position", models.IntegerField()),
                ("startedAt", django_delayqueue.models.fields.EpochField()),
                ("finishedAt", django_delayqueue.models.fields.EpochField(null=True)),
                ("until", django_delayqueue.models.fields.EpochField(null=True)),
                ("result", django_delayqueue.models.fields.ResultField(null=True)),
                (
                    "gather",
                    django_delayqueue.models.fields.ExactCharField(max_length=32, null=True),
                ),
            ],
            options={
                "db_table": "delayed_queue_step",
                "default_permissions": (),
                "indexes": [models.Index(fields=["workflow"], name="delayed_queue_step_workflow")],
            },
        ),
    ]
