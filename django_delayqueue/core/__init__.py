"""Options, declarations, time and JSON. Nothing here uses a database."""
