"""Give the campaigns that are already stored a memory of the keys that can still be seen.

One that has held messages, and none that is waiting for its first run, is taken to be on hold.
"""

from typing import Any

from django.db import migrations, router

from ._tuning import tune_busy_table

ROWS_AT_A_TIME = 2000


def remember_keys(apps: Any, schema_editor: Any) -> None:
    using = schema_editor.connection.alias
    memories = apps.get_model("django_delayqueue", "KeyMemory").objects.using(using)
    keys = apps.get_model("django_delayqueue", "RememberedKey").objects.using(using)
    ids: dict[tuple[str, str], int] = {}
    existing = schema_editor.connection.introspection.table_names()
    tables = [
        model
        for model in apps.get_models()
        if {"pKind", "pKey", "campaign"} <= {field.name for field in model._meta.local_fields}
        and model._meta.db_table in existing
        and router.allow_migrate_model(using, model)
    ]
    # The archive comes last, so that a message which finishes meanwhile is met there.
    for model in sorted(tables, key=lambda model: model.__name__ == "ArchivedMessage"):
        rows = model._base_manager.using(using)
        rows = rows.filter(campaign__gt="").order_by("pk")
        rows, last = rows.values_list("pk", "pKind", "campaign", "pKey"), 0
        while part := list(rows.filter(pk__gt=last)[:ROWS_AT_A_TIME]):
            for kind, campaign in {row[1:3] for row in part} - ids.keys():
                ids[kind, campaign] = memories.get_or_create(
                    queue=kind.partition("|")[0], campaign=campaign, isCancelList=False
                )[0].pk
            new = [keys.model(id=f"{ids[row[1:3]]}/{row[3]}") for row in part]
            keys.bulk_create(new, ignore_conflicts=True)
            last = part[-1][0]
        if model.__name__ != "ArchivedMessage":
            names = rows.order_by().values_list("pKind", "campaign").distinct()
            waiting = names.filter(scheduledAt__isnull=False, attemptCount=0, workflow=None)
            held = {*names.filter(scheduledAt=None)} - {*waiting}
            memories.filter(pk__in=[ids[name] for name in held if name in ids]).update(isHeld=True)


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("django_delayqueue", "0018_pipeline")]

    operations = [
        tune_busy_table("rememberedkey"),
        migrations.RunPython(
            remember_keys,
            migrations.RunPython.noop,
            hints={"model_name": "rememberedkey"},
            atomic=False,
        ),
    ]
