"""The recipe in docs/django-tenants.md, whose blocks are those marked `py`."""

import re
from uuid import uuid4

import pytest

from tests.support.databases import query, with_name
from tests.support.selection import database_url
from tests.support.tools import ROOT

pytestmark = pytest.mark.only_on("postgresql")

FILES = {
    "settings.py": """
from tests.settings import *

del DATABASES["other"]
DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
SHARED_APPS = ["django_tenants", "django.contrib.contenttypes", "customers"]
TENANT_APPS = ["shop"]
INSTALLED_APPS = SHARED_APPS + TENANT_APPS
TENANT_MODEL = "customers.Customer"
TENANT_DOMAIN_MODEL = "customers.Domain"
ROOT_URLCONF = None
""",
    "customers/__init__.py": "",
    "customers/models.py": """
from django_tenants.models import DomainMixin, TenantMixin

class Customer(TenantMixin): ...
class Domain(DomainMixin): ...
""",
    "shop/__init__.py": "",
    "shop/models.py": """
from django.db import models

class Order(models.Model):
    paid = models.BooleanField(default=False)
""",
    "shop/queues.py": """
from customers.models import Customer
from django_delayqueue import Queue
from tests.support.records import record

@Queue("careless").handler
def stay_in_a_tenant(message):
    record(schema=connection.schema_name)
    if message.payload == "set_schema":
        connection.set_schema("north")
    else:
        connection.set_tenant(Customer.objects.get(schema_name="south"))
    Order.objects.count()
""",
}
SET_UP = """
    from django.core.management import call_command
    from customers.models import Customer

    call_command("makemigrations", "customers", "shop")
    call_command("migrate_schemas", "--shared")
    for name in ("north", "south"):
        Customer(schema_name=name).save()
"""


@pytest.fixture
def tenants(make_project):
    name = f"test_tenants_{uuid4().hex}"
    query(database_url(), f"CREATE DATABASE {name}")
    try:
        with make_project(with_name(database_url(), name)) as project:
            page = (ROOT / "docs/django-tenants.md").read_text()
            recipe = dict(re.findall(r"^```py\n# (\S+)\n(.*?)^```", page, re.S | re.M))
            for path, source in FILES.items():
                project.add_file(path, source + recipe.get(path, ""))
            project.script(SET_UP)
            yield project
    finally:
        query(database_url(), f"DROP DATABASE {name} WITH (FORCE)")


def test_one_worker_serves_every_tenant(tenants):
    tenants.script("""
        from django.db import transaction
        from django_tenants.utils import schema_context
        from shop.models import Order
        from shop.queues import settle_later

        for schema in ("north", "south"):
            with schema_context(schema):
                settle_later(Order.objects.create())
                unpaid = Order.objects.create()
                with transaction.atomic():
                    settle_later(unpaid)
                    transaction.set_rollback(True)
    """)

    assert "E011" not in tenants.manage("run_delayqueue_worker", "--burst").stderr

    for schema in ("north", "south"):
        paid = tenants.query(f"SELECT paid FROM {schema}.shop_order ORDER BY id")
        assert paid == [(True,), (False,)]
    assert tenants.query("SELECT * FROM public.delayed_queue") == []


def test_each_message_starts_in_the_public_schema(tenants):
    tenants.script("""
        from django_delayqueue import Queue

        for way in ("set_schema", "set_tenant") * 2:
            Queue.named("careless").offer(way)
    """)

    tenants.manage("run_delayqueue_worker", "--burst", "--threads", 1)

    assert tenants.records() == [{"schema": "public"}] * 4
