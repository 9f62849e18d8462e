from django.db import migrations

from django_delayqueue.models.fields import ExactCharField


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0010_logged_keys"),
    ]

    operations = [
        migrations.AddField(
            model_name=model_name,
            name="campaign",
            field=ExactCharField(
                blank=True, editable=False, max_length=200, null=True, verbose_name="campaign"
            ),
        )
        for model_name in ("archivedmessage", "delayedmessage")
    ]
