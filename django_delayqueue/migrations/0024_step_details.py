from django.db import migrations, models

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [("django_delayqueue", "0023_skipped_ticks_and_last_runs")]

    operations = [
        migrations.AddField(
            model_name="step",
            name="details",
            field=django_delayqueue.models.fields.ResultField(null=True),
        ),
        migrations.AddIndex(
            model_name="step",
            index=models.Index(
                fields=["workflow", "sort", "position"], name="delayed_queue_step_order"
            ),
        ),
    ]
