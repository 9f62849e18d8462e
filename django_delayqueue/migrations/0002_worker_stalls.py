from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_delayqueue", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="workerrecord",
            name="stalls",
            field=models.JSONField(blank=True, null=True, verbose_name="stalls"),
        ),
    ]
