from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("testapp", "0003_steps"),
    ]

    operations = [
        migrations.AddField(
            model_name="groupedmessage",
            name="context",
            field=models.JSONField(blank=True, editable=False, null=True, verbose_name="context"),
        ),
    ]
