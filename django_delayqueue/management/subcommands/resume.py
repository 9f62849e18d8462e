from . import pause


class Command(pause.Command):
    help = "Lets consumers claim from paused queues again."
    paused, done = False, "Resumed"
