"""Saves a run's reward, which makes its output directory a valid `--reward`."""

from alignment.data.user_leakage import build_training_user_rows
from alignment.run.context import RunContext
from alignment.scoring.scorer import Scorer
from alignment.storage.output_directory import TRAINING_USERS_FILE


def save_run_reward(context: RunContext, scorer: Scorer) -> None:
    """Save the reward of `scorer` to the run's `reward/`.

    If `--reward auto` fitted a fusion, its training users are recorded too, so that `eval-reward` refuses to
    test it on them.
    """
    context.output.save_reward(scorer.reward, scorer.checklist_reward)
    selection = context.resources.results.get("auto")
    if isinstance(selection, dict) and selection["selected"] == "fusion":
        context.output.save_rows(TRAINING_USERS_FILE, build_training_user_rows(scorer.history.feedback))
    else:
        (context.output.path / TRAINING_USERS_FILE).unlink(missing_ok=True)
