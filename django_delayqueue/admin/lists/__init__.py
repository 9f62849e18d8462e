"""Lists that stay quick in a table of any size."""
