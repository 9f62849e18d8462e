import json
from collections import Counter
from http import HTTPStatus

from django.http import HttpResponse, HttpResponseBadRequest
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

OUT_OF_STOCK = ["samovar"]
calls = Counter()


@csrf_exempt
@require_POST
def ship(request):
    """Fails the first two calls for every order."""
    try:
        key, product = request.headers["Idempotency-Key"], json.loads(request.body)["product"]
    except (KeyError, TypeError, ValueError):
        return HttpResponseBadRequest("Send an Idempotency-Key, and JSON with a product.")
    if product in OUT_OF_STOCK:
        return HttpResponse(status=HTTPStatus.UNPROCESSABLE_ENTITY)
    calls[key] += 1
    busy = calls[key] <= 2
    return HttpResponse(status=HTTPStatus.SERVICE_UNAVAILABLE if busy else HTTPStatus.ACCEPTED)
