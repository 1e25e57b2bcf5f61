"""The training, validation and test splits of `train-judge`."""

from collections.abc import Sequence
from dataclasses import dataclass

from alignment.data.splits import TrainTestSplit, split_train_test
from reward.chat import get_prompt_key
from reward.data import Feedback, Query, list_user_ids
from reward.data.splits import SplitBy
from reward.errors import InputError

MIN_USER_COUNT = 3  # one for each split


@dataclass(frozen=True)
class FeedbackSplits:
    """Feedback in three parts. The test part is that of `eval-reward` with the same options.

    Attributes:
        by: What is held out: "user", "prompt" or "both".
        validation: The split of everything but the test part. Its `train` is the training feedback.
        test: The split of all feedback.
    """

    by: SplitBy
    validation: TrainTestSplit[Feedback]
    test: TrainTestSplit[Feedback]

    def select_training_rows[Q: Query](self, rows: Sequence[Q]) -> list[Q]:
        """Return the rows of another file that have neither a held-out user nor a held-out prompt."""
        held_out = [*self.validation.test_history, *self.test.test_history]
        user_ids = set() if self.by == "prompt" else set(list_user_ids(held_out))
        prompt_keys = set()
        if self.by != "user":
            prompt_keys = {
                get_prompt_key(record.prompt) for record in (*self.validation.test, *self.test.test)
            }
        return [
            row
            for row in rows
            if row.user_id not in user_ids and get_prompt_key(row.prompt) not in prompt_keys
        ]


def split_feedback(
    feedback: Sequence[Feedback], by: SplitBy, test_size: float, validation_size: float
) -> FeedbackSplits:
    """Hold out a test part, and then a validation part of the remainder.

    Args:
        feedback: Records of any kind.
        by: What to hold out. "auto" is "user", or "prompt" if there are too few users for three parts.
        test_size: The test users or prompts: a fraction, or a count if 1 or more. 0 leaves the part empty.
        validation_size: The validation users or prompts, likewise. It must be positive.

    Returns:
        The three parts.

    Raises:
        InputError: If a part would be empty.
    """
    user_count = len(list_user_ids(feedback))
    if by == "auto":
        by = "user" if user_count >= MIN_USER_COUNT else "prompt"
    if not user_count:
        by = "prompt"
    try:
        test = split_train_test(feedback, test_size, by) if test_size else TrainTestSplit(feedback, [], [])
        validation = split_train_test(test.train, validation_size, by)
    except InputError as error:
        raise InputError(
            f"--test_users {test_size:g} and --validation_users {validation_size:g} do not fit --data: "
            f"{error}"
        ) from None
    return FeedbackSplits(by, validation, test)
