from datetime import timedelta
from pathlib import Path

import django
import environ

BASE_DIR = Path(__file__).resolve().parent.parent
env = environ.Env()

DEBUG = env.bool("DEBUG", default=True)
SECRET_KEY = env.str("SECRET_KEY", default="an example, to be served on loopback only")
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]

DATABASES = {"default": env.db("DATABASE_URL", default=f"sqlite:///{BASE_DIR}/db.sqlite3")}
if DATABASES["default"]["ENGINE"].endswith("sqlite3"):
    # The site and the worker both write. This makes them take turns.
    DATABASES["default"]["OPTIONS"] = {
        "transaction_mode": "IMMEDIATE",
        "init_command": "PRAGMA journal_mode = WAL",
    }
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

SHOP_APPS = sorted(path.parent.name for path in BASE_DIR.glob("*/apps.py"))
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_delayqueue",
    *SHOP_APPS,
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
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
LOGIN_URL = "admin:login"
ROOT_URLCONF = "config.urls"
STATIC_URL = "static/"
TIME_ZONE = env.str("TIME_ZONE", default="UTC")

# Mail is printed by the worker that sends it.
DEFAULT_FROM_EMAIL = "shop@example.com"
if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": "django.core.mail.backends.console.EmailBackend"}}
else:
    EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"

REMINDER_DELAY = timedelta(seconds=env.float("REMINDER_SECONDS", default=3600))
DIGEST_DELAY = timedelta(seconds=env.float("DIGEST_SECONDS", default=60))
RESERVATION_TIME = timedelta(seconds=env.float("RESERVATION_SECONDS", default=3 * 24 * 3600))
WAREHOUSE_URL = env.str("WAREHOUSE_URL", default="http://127.0.0.1:8000/warehouse/")
