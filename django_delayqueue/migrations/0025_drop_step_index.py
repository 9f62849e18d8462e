"""Apart from the migration before it, which may build the index's successor only as it ends."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("django_delayqueue", "0024_step_details")]

    operations = [migrations.RemoveIndex(model_name="step", name="delayed_queue_step_workflow")]
