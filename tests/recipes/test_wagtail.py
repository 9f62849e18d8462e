"""The site that `wagtail start` makes, with the recipe's settings and two real workers."""

import sys

import django
import pytest

from tests.recipes.pages import blocks
from tests.support.environments import DEPENDENCIES, EXTRAS, Environment
from tests.support.tools import ROOT

pytestmark = pytest.mark.only_on("postgresql", "sqlite")

RECIPE = blocks((ROOT / "docs/wagtail.md").read_text())
SETTINGS = """
import environ
from cms.settings.dev import *

DATABASES = {"default": environ.Env().db()}
INSTALLED_APPS += ["app", "django.contrib.postgres"]  # Wagtail's search needs it on PostgreSQL
"""
MODELS = """
    from django.db import models
    from wagtail.models import Page

    class Article(Page):
        see_also = models.ForeignKey(Page, models.SET_NULL, null=True, related_name="+")
        content_panels = [*Page.content_panels, "see_also"]
"""
# Six times quicker than Wagtail's migrations. Only those of its search do more than create tables.
CREATE_TABLES = """
    from django.apps import apps
    from django.contrib.contenttypes.models import ContentType
    from django.core.management import call_command
    from django.db import connection
    from wagtail.models import Locale, Page, Site

    migrated = ["wagtailsearch", "django_delayqueue"]
    with connection.schema_editor() as editor:
        for model in apps.get_models():
            if model._meta.app_label not in migrated and model._meta.can_migrate(connection):
                editor.create_model(model)
    call_command("migrate", "wagtailcore", fake=True)
    for label in migrated:
        call_command("migrate", label)

    ContentType.objects.get_for_models(*apps.get_models())
    Locale.objects.create(language_code="en")
    home = Page.add_root(title="Root").add_child(instance=Page(title="Home"))
    Site.objects.create(hostname="testserver", root_page=home, is_default_site=True)
"""
# The first task to read the first draft is slow to write it. With another thread free, the tasks
# of the later versions overtake it.
SLOW_FIRST_DRAFT = """
    import os, time
    from pathlib import Path
    from django.db.models.signals import post_init
    from .models import Article

    def dawdle(instance, **details):
        if "WORKER" in os.environ and instance.title == "Draft 0" and not Path("slow").exists():
            Path("slow").touch()
            time.sleep(3)

    post_init.connect(dawdle, Article)
"""
EDITOR = """
    from pathlib import Path
    from django.contrib.auth.models import User
    from django.test import Client
    from wagtail.models import Page, ReferenceIndex
    from app.models import Article
    from django_delayqueue.models import DelayedMessage
    from tests.support.waiting import wait_until

    editor = Client()
    editor.force_login(User.objects.create_superuser("editor"))
    root, home = Page.objects.order_by("depth")

    def publish(path, slug, title, see_also):
        form = {"title": title, "slug": slug, "see_also": see_also.pk, "action-publish": "yes"}
        assert editor.post(f"/admin/pages/{path}/", form).status_code == 302
        return Article.objects.get(slug=slug)

    see_also = home
    for number in range(4):
        page = publish(f"add/app/article/{home.pk}", number, f"Draft {number}", root)
        wait_until(Path("slow").exists)
        see_also = publish(f"{page.pk}/edit", number, f"Final {number}", see_also)
    wait_until(lambda: not DelayedMessage.objects.exists(), timeout=300)

    search = Article.objects.search
    found = {word: sorted(page.title for page in search(word)) for word in ("draft", "final")}
    references = ReferenceIndex.objects.filter(model_path="see_also")
    titles = {str(page.pk): page.title for page in Page.objects.all()}
    links = sorted([titles[each.object_id], titles[each.to_object_id]] for each in references)
    record(found=found, links=links)
"""


@pytest.fixture
def wagtail_python():
    """Beside this pass's own version of Django."""
    series = "{}.{}".format(*django.VERSION)
    name = "wagtail-python{}.{}-django{}".format(*sys.version_info[:2], series)
    environment = Environment(name)
    ours = [*DEPENDENCIES, *EXTRAS["postgres"], "django-environ"]
    environment.install(["wagtail", f"Django=={series}.*", *ours])
    return environment.python


def test_search_and_references_follow_an_editor(
    wagtail_python, empty_database, make_project, database
):
    site = make_project(empty_database)
    site.python = wagtail_python
    (site.folder / "manage.py").unlink()
    site.run(wagtail_python.with_name("wagtail"), "start", "cms", ".")
    on_sqlite = RECIPE["settings.py, on SQLite"] if database == "sqlite" else ""
    site.add_file("settings.py", SETTINGS + RECIPE["settings.py"] + on_sqlite)
    site.add_file("app/models.py", MODELS)
    site.add_file("app/queues.py", SLOW_FIRST_DRAFT)
    site.add_file("app/migrations/__init__.py", "")  # or `migrate` would try to load its model
    site.script(CREATE_TABLES)
    worker = site.worker("--processes", 2, env={"WORKER": "1"})
    worker.wait_for_log("started", count=2)

    site.script(EDITOR, timeout=600)

    finals = [f"Final {number}" for number in range(4)]
    (seen,) = site.records()
    assert seen["found"] == {"draft": [], "final": finals}
    assert seen["links"] == [list(pair) for pair in zip(finals, ["Home", *finals], strict=False)]
    assert site.query("SELECT DISTINCT outcome FROM delayed_queue_archive") == [("succeeded",)]
    assert "add this to the end of your settings" not in worker.log
