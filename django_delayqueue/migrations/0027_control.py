from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0026_kept_until"),
    ]

    operations = [
        migrations.AddField(
            model_name="grouppermit",
            name="rate",
            field=models.CharField(max_length=16, null=True),
        ),
        migrations.AddField(
            model_name="grouppermit",
            name="setAt",
            field=django_delayqueue.models.fields.EpochField(null=True),
        ),
        migrations.AddField(
            model_name="queuestate",
            name="concurrency",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="queuestate",
            name="limitsSetAt",
            field=django_delayqueue.models.fields.EpochField(null=True),
        ),
        migrations.AddField(
            model_name="queuestate",
            name="pausedUntil",
            field=django_delayqueue.models.fields.EpochField(null=True),
        ),
        migrations.AddField(
            model_name="queuestate",
            name="rate",
            field=models.CharField(max_length=16, null=True),
        ),
    ]
