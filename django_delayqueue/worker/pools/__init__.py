"""Where handlers run: on threads, or on an event loop."""
