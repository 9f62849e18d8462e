from django.apps import AppConfig


class WarehouseConfig(AppConfig):
    """Stands in for another company's server, and an unreliable one."""

    name = "warehouse"
