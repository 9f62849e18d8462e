from django.db import migrations

from django_delayqueue.models.fields import ExactCharField


class Migration(migrations.Migration):
    dependencies = [
        ("testapp", "0004_context"),
    ]

    operations = [
        migrations.AddField(
            model_name="groupedmessage",
            name="campaign",
            field=ExactCharField(
                blank=True, editable=False, max_length=200, null=True, verbose_name="campaign"
            ),
        ),
    ]
