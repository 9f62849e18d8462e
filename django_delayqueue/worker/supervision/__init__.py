"""Starting, watching, stopping and replacing worker processes."""
