"""Settings of the test suite, of the projects that it starts, and of mypy."""

import os
import secrets
import tempfile
from pathlib import Path

import environ


def database(variable):
    """The database that an environment variable names, else SQLite."""
    config = environ.Env.db_url_config(os.environ.get(variable) or "sqlite://:memory:")
    # Unique, so that several runs can share a server.
    name = f"test_delayqueue_{secrets.token_hex(6)}"
    if config["ENGINE"].endswith("sqlite3"):
        # A file, so that a worker process can reach it.
        config["TEST"] = {"NAME": str(Path(tempfile.gettempdir(), f"{name}.sqlite3"))}
        config["OPTIONS"] = {"init_command": "PRAGMA synchronous = OFF"}
    elif config["ENGINE"].endswith("mysql"):
        config["TEST"] = {"NAME": name, "CHARSET": "utf8mb4"}
    else:
        config["TEST"] = {"NAME": name}
    config["TEST"]["DEPENDENCIES"] = []
    return config


# pytest-django creates "other" only if a selected test asks for it.
DATABASES = {"default": database("DATABASE_URL"), "other": database("OTHER_DATABASE_URL")}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
# The sweep would hide a group that something else has left blocked.
DELAYQUEUE = {"SWEEP_INTERVAL": None}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_delayqueue",
    "tests.testapp",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
ROOT_URLCONF = "tests.urls"
SECRET_KEY = "for tests only"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
USE_TZ = True
