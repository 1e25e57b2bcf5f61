"""Feedback that may be empty, as that of a saved reward is once its users are deleted."""

from reward.data import Feedback, load_feedback
from reward.data.sources import Source


def load_optional_feedback(source: Source) -> list[Feedback]:
    """Load feedback as `load_feedback` does, except that an empty list or tuple is not an error."""
    if isinstance(source, list | tuple) and not source:
        return []
    return load_feedback(source)
