from ..exceptions import DelayQueueError


class PipelineError(DelayQueueError):
    """A step of the pipeline stopped. It is safe to run it again."""
