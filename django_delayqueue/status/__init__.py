"""How each queue is doing, for the commands, the metrics and the admin."""
