"""The worker.

One thread claims (`dispatcher`), pools run the handlers (`threads`, `event_loop`), one thread acks
and renews (`settler`), and one does everything periodic (`chores`). `process` ties them together.

Nothing is imported here, because a supervisor's child enters this package before Django is set up.
"""
