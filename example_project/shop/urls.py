from django.urls import path

from . import views

urlpatterns = [
    path("", views.place_order, name="place-order"),
    path("orders/<int:pk>/", views.show_order, name="order"),
    path("orders/<int:pk>/pay/", views.pay, name="pay"),
]
