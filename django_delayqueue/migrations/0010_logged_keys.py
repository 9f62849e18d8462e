from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_delayqueue", "0009_stored_schedules"),
    ]

    operations = [
        migrations.CreateModel(
            name="LoggedKeys",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("entry", models.BigIntegerField()),
                ("digests", models.TextField()),
            ],
            options={
                "db_table": "delayed_queue_logged_keys",
                "default_permissions": (),
            },
        ),
    ]
