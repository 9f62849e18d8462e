"""Apart from the migration before it, which builds its indexes only as it ends."""

from django.db import migrations

from ._tuning import tune_busy_table


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("django_delayqueue", "0005_steps")]

    operations = [tune_busy_table(name) for name in ("step", "gather", "childresult")]
