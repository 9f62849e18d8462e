"""Forms, and the pages that add or edit a message."""
