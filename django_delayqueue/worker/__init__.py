"""The worker.

One thread claims (`dispatcher`), pools run the handlers (`threads`, `event_loop`, `isolation`) on
an `executor`, one thread acks and renews (`completer`), and one does everything `periodic`.
`process` ties them together, and `launch` starts it.

Nothing is imported here, because a supervisor's child enters this package before Django is set up.
"""
