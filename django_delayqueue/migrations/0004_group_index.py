"""Not atomic, so that the index can be built while messages go on being offered and claimed."""

from typing import Any

from django.db import migrations, models

from django_delayqueue import dialects
from django_delayqueue.models.indexes import GroupIndex


class AddIndexOnline(migrations.AddIndex):
    def database_forwards(self, app_label: str, schema_editor: Any, *states: Any) -> None:
        model = states[-1].apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(schema_editor.connection.alias, model):
            dialects.server(schema_editor.connection).add_index(schema_editor, model, self.index)


def tune_permits(apps: Any, schema_editor: Any) -> None:
    model, connection = apps.get_model("django_delayqueue.GroupPermit"), schema_editor.connection
    for sql in dialects.server(connection).vacuum_sql(model._meta.db_table):
        schema_editor.execute(sql)
    # Django adds a second index to a text primary key on PostgreSQL, for LIKE. Nothing uses it.
    with connection.cursor() as cursor:
        found = connection.introspection.get_constraints(cursor, model._meta.db_table)
    for name in [name for name in found if name.endswith("_like")]:
        schema_editor.remove_index(model, models.Index(fields=["holder"], name=name))


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("django_delayqueue", "0003_groups")]

    operations = [
        migrations.RunPython(
            tune_permits, migrations.RunPython.noop, hints={"model_name": "grouppermit"}
        ),
        AddIndexOnline(
            model_name="delayedmessage",
            index=GroupIndex(
                fields=["pKind", "group", "groupPosition", "id"],
                name="delayed_que_pKind_3056e3_idx",
            ),
        ),
    ]
