"""The least that an offer can be on Django's connection: one INSERT, with nothing checked."""

import json
import time

from django.db import connection

INSERT = """INSERT INTO delayed_queue
("pKind", "pKey", payload, "scheduledAt", "scheduledAtInitially", "createdAt")
VALUES ('jobs|json', %s, %s, %s, %s, %s)"""


def offer_each(messages):
    for number, _ in messages:
        payload, now = json.dumps({"number": number}).encode(), int(time.time() * 1000)
        with connection.cursor() as cursor:
            cursor.execute(INSERT, [f"{number:09}", payload, now, now, now])
