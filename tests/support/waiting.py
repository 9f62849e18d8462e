import time

# Generous, because the machine may be loaded. Only a failing test waits this long.
TIMEOUT = 60


def wait_until(condition, timeout=TIMEOUT, what=None, longest_pause=0.1):
    """Call `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what or condition}; last saw {value!r}.")
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)
    return value
