from django.db import migrations, models

import django_delayqueue.models.fields
import django_delayqueue.models.indexes


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0002_worker_stalls"),
    ]

    operations = [
        migrations.CreateModel(
            name="GroupPermit",
            fields=[
                (
                    "holder",
                    django_delayqueue.models.fields.ExactCharField(
                        max_length=150, primary_key=True, serialize=False
                    ),
                ),
                ("queue", django_delayqueue.models.fields.ExactCharField(max_length=100)),
                ("group", django_delayqueue.models.fields.ExactCharField(max_length=200)),
                ("amount", models.IntegerField(default=1)),
                ("expiresAt", django_delayqueue.models.fields.EpochField()),
                ("deadLetter", models.BigIntegerField(null=True)),
            ],
            options={
                "db_table": "delayed_queue_group_permit",
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="archivedmessage",
            name="group",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, max_length=200, null=True, verbose_name="group"
            ),
        ),
        migrations.AddField(
            model_name="delayedmessage",
            name="group",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, max_length=200, null=True, verbose_name="group"
            ),
        ),
        migrations.AddField(
            model_name="delayedmessage",
            name="groupPosition",
            field=models.BigIntegerField(blank=True, db_default=0, editable=False, null=True),
        ),
        migrations.AddIndex(
            model_name="grouppermit",
            index=models.Index(fields=["group", "queue"], name="delayed_queue_group_name"),
        ),
        migrations.AddIndex(
            model_name="grouppermit",
            index=django_delayqueue.models.indexes.GroupIndex(
                fields=["queue", "expiresAt"], name="delayed_queue_group_expiry"
            ),
        ),
    ]
