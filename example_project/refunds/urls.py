from django.urls import path

from . import views

urlpatterns = [
    path("orders/<int:pk>/refund/", views.ask_for_refund, name="ask-for-refund"),
    path("refunds/", views.desk, name="refund-desk"),
    path("refunds/take/", views.take_next, name="take-refund"),
    path("refunds/take/<int:pk>/", views.take, name="take-refund"),
    path("refunds/orders/<int:pk>/", views.decide, name="decide-refund"),
    path("refunds/orders/<int:pk>/parcel/", views.check_parcel, name="check-parcel"),
]
