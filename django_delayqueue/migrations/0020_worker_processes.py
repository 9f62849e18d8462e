from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [("django_delayqueue", "0019_remember_campaigns")]

    operations = [
        migrations.AddField(
            model_name="workerrecord",
            name="isolated",
            field=models.IntegerField(blank=True, null=True, verbose_name="isolated processes"),
        ),
        migrations.AddField(
            model_name="workerrecord",
            name="phase",
            field=models.CharField(
                blank=True,
                choices=[
                    ("handing over", "handing over"),
                    ("stopping", "stopping"),
                    ("stopped", "stopped"),
                ],
                max_length=16,
                null=True,
                verbose_name="phase",
            ),
        ),
        migrations.AddField(
            model_name="workerrecord",
            name="samplingSince",
            field=django_delayqueue.models.fields.EpochField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="queuemetric", name="peak", field=models.BigIntegerField(null=True)
        ),
    ]
