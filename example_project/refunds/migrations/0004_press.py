from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("refunds", "0003_groups_and_steps"),
    ]

    operations = [
        migrations.CreateModel(
            name="Press",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("page", models.UUIDField()),
                ("button", models.CharField(max_length=200)),
                ("answer", models.CharField(max_length=300)),
                ("at", models.DateTimeField(auto_now_add=True, db_index=True)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("page", "button"), name="refunds_press_once")
                ],
            },
        ),
    ]
