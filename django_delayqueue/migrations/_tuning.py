"""An operation that several migrations share. Some are released, so it must not change."""

from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.state import StateApps

from django_delayqueue import db


def tune_busy_table(model_name: str) -> migrations.RunPython:
    """Tune a table with a text as its primary key, whose rows come and go with messages."""

    def tune(apps: StateApps, schema_editor: BaseDatabaseSchemaEditor) -> None:
        model = apps.get_model("django_delayqueue", model_name)
        connection = schema_editor.connection
        for sql in db.server(connection).vacuum_sql(model._meta.db_table):
            schema_editor.execute(sql)
        # Django adds a second index to such a key on PostgreSQL, for LIKE. Nothing uses it.
        with connection.cursor() as cursor:
            found = connection.introspection.get_constraints(cursor, model._meta.db_table)
        for name in [name for name in found if name.endswith("_like")]:
            schema_editor.remove_index(model, models.Index(fields=[model._meta.pk.name], name=name))

    return migrations.RunPython(
        tune, migrations.RunPython.noop, hints={"model_name": model_name}, atomic=False
    )
