"""What can be done to messages. The manager, the worker and the pipeline all come through here."""
