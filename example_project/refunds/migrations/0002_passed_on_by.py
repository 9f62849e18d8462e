from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("refunds", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="refundrequest",
            name="passed_on_by",
            field=models.CharField(blank=True, default="", max_length=150),
        ),
    ]
