from django.db import migrations

import django_delayqueue.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("testapp", "0002_groups"),
    ]

    operations = [
        migrations.AddField(
            model_name="groupedmessage",
            name="waitsFor",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, editable=False, max_length=250, null=True
            ),
        ),
        migrations.AddField(
            model_name="groupedmessage",
            name="workflow",
            field=django_delayqueue.models.fields.ExactCharField(
                blank=True, editable=False, max_length=32, null=True
            ),
        ),
    ]
