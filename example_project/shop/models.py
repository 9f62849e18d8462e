from decimal import Decimal

from django.db import models
from django.urls import reverse


class Product(models.TextChoices):
    KETTLE = "kettle", "Copper kettle"
    TEAPOT = "teapot", "Cast-iron teapot"
    SENCHA = "sencha", "Sencha, 100 g"
    SAMOVAR = "samovar", "Samovar"


PRICES = {
    Product.KETTLE: Decimal("64.00"),
    Product.TEAPOT: Decimal("38.50"),
    Product.SENCHA: Decimal("9.90"),
    Product.SAMOVAR: Decimal("240.00"),
}


class Order(models.Model):
    email = models.EmailField()
    product = models.CharField(max_length=20, choices=Product)
    total = models.DecimalField(max_digits=8, decimal_places=2)
    placed_at = models.DateTimeField(auto_now_add=True)
    paid_at = models.DateTimeField(null=True, blank=True)
    # Each copy of the order form has an id, so that one that is sent twice makes one order.
    form_id = models.UUIDField(null=True, editable=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["form_id", "product", "email"], name="shop_order_once")
        ]

    def __str__(self):
        return f"Order {self.pk}"

    def get_absolute_url(self):
        return reverse("order", args=[self.pk])

    @property
    def key(self):
        """The key of this order's message, in every queue."""
        return f"order/{self.pk}"

    @property
    def warehouse(self):
        return "Hamburg" if self.product == Product.SENCHA else "Leipzig"

    def log(self, text):
        self.events.create(text=text)


class Event(models.Model):
    """A line of an order's history."""

    order = models.ForeignKey(Order, models.CASCADE, related_name="events")
    at = models.DateTimeField(auto_now_add=True)
    text = models.CharField(max_length=200)

    class Meta:
        ordering = ["pk"]

    def __str__(self):
        return self.text
