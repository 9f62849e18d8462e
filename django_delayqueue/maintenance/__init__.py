"""What an operator does to many messages at once, and what keeps the tables small."""
