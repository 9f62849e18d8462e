"""Work that a worker does now and then, on a thread of its own."""
