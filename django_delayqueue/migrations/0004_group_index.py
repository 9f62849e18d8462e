"""Not atomic, so that the index can be built while messages go on being offered and claimed."""

from typing import Any

from django.db import migrations

from django_delayqueue import db
from django_delayqueue.models.indexes import GroupIndex

from ._tuning import tune_busy_table


class AddIndexOnline(migrations.AddIndex):
    def database_forwards(self, app_label: str, schema_editor: Any, *states: Any) -> None:
        model = states[-1].apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(schema_editor.connection.alias, model):
            db.server(schema_editor.connection).add_index(schema_editor, model, self.index)


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("django_delayqueue", "0003_groups")]

    operations = [
        tune_busy_table("grouppermit"),
        AddIndexOnline(
            model_name="delayedmessage",
            index=GroupIndex(
                fields=["pKind", "group", "groupPosition", "id"],
                name="delayed_que_pKind_3056e3_idx",
            ),
        ),
    ]
