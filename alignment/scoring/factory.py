"""Construction of the rewards that a command's options specify."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from alignment.config.arguments import ChecklistArguments, RewardArguments
from alignment.config.saved_reward import find_profile_source
from alignment.run.resources import RunResources
from alignment.scoring.auto import load_auto_reward
from reward import ChecklistReward, FusionReward, MixedReward, RemoteReward
from reward.checklist.checklist import deduplicate_criteria
from reward.checklist.overrides import load_overrides
from reward.checklist.team_criteria import load_team_criteria
from reward.contract import RewardFunction
from reward.data import Feedback
from reward.network import is_url
from reward.saving.layout import is_stored_reward
from reward.saving.loading import LoadedRewards, load_rewards
from reward.saving.references import import_reward, is_reference
from reward.storage.cache import ResultCache
from reward.team_reward import apply_team_criteria


def get_checklist_kwargs(args: ChecklistArguments) -> dict[str, Any]:
    """Convert the checklist options in `args` to keyword arguments of `ChecklistReward`."""
    kwargs = {option.name: getattr(args, option.name) for option in fields(ChecklistArguments)}
    kwargs["dtype"] = kwargs.pop("judge_dtype")
    kwargs["team_criteria"] = args.team_criteria or ()
    return kwargs


def build_checklist_reward(
    args: ChecklistArguments,
    history: Sequence[Feedback],
    cache: ResultCache,
    population: Sequence[Feedback] | None = None,
) -> ChecklistReward:
    """Build a checklist reward that caches its scores.

    Args:
        args: The checklist options.
        history: The feedback that users' profiles are written from.
        cache: Stores profiles, checklists and scores.
        population: The feedback that the population's profile is written from. Defaults to `history`.

    Returns:
        The reward.

    Raises:
        InputError: If an option is invalid.
    """
    kwargs = get_checklist_kwargs(args)
    return ChecklistReward(history=history, population=population, cache=cache, cache_scores=True, **kwargs)


def load_named_reward(
    name: str,
    checklist_reward: ChecklistReward,
    args: RewardArguments | None = None,
    resources: RunResources | None = None,
) -> RewardFunction:
    """Load the reward that one value of `--reward` specifies.

    Args:
        name: `auto`, `checklist`, a reward server's URL, `module:name`, `file.py:name`, a saved reward,
            a run's output directory, or a fusion's directory or Hub name.
        checklist_reward: The result for `checklist`. A fusion uses its history, cache and `max_failure_rate`.
        args: The options of `auto`, and a fusion's `expert_devices` and `trust_expert_code`.
        resources: The run's resources, for `auto`.

    Returns:
        The reward.

    Raises:
        InputError: If the reward cannot be loaded.
    """
    args = args or RewardArguments()
    if name == "auto":
        return load_auto_reward(args, checklist_reward, resources or RunResources(checklist_reward.cache))
    if name == "checklist":
        return checklist_reward
    if is_url(name):
        return RemoteReward(name, columns=None)
    if is_reference(name):
        return import_reward(name)
    if is_stored_reward(name):
        feedback = checklist_reward.history.feedback
        return _load_saved_rewards(name, feedback, checklist_reward.cache, args).reward
    return FusionReward.from_pretrained(
        name,
        checklist_reward.history.feedback,
        devices=args.expert_devices or None,
        trust_remote_code=args.trust_expert_code,
        cache=checklist_reward.cache,
        max_failure_rate=checklist_reward.max_failure_rate,
        quality_floor=checklist_reward.quality_floor or False,
    )


def build_reward(
    args: RewardArguments,
    checklist_reward: ChecklistReward,
    resources: RunResources,
    loaded_rewards: Mapping[str, RewardFunction] | None = None,
) -> RewardFunction:
    """Load every value of `--reward`, and mix them if there are several.

    Args:
        args: The reward options.
        checklist_reward: As in `load_named_reward`. A mix is calibrated on a fixed sample of its history.
        resources: The run's resources.
        loaded_rewards: The values of `--reward` that are already loaded, by name.

    Returns:
        The only reward, or a calibrated `MixedReward`, with the team criteria applied.

    Raises:
        InputError: If a reward cannot be loaded, or `mix_weights` is invalid.
    """
    rewards = []
    for name in args.reward:
        loaded_reward = (loaded_rewards or {}).get(name)
        rewards.append(loaded_reward or load_named_reward(name, checklist_reward, args, resources))
    if len(rewards) == 1:
        return apply_team_criteria(rewards[0], checklist_reward)

    mixed_reward = MixedReward(rewards, args.mix_weights or None, max_failure_rate=args.max_failure_rate)
    mixed_reward.calibrate_on_feedback(checklist_reward.history.feedback)
    return apply_team_criteria(mixed_reward, checklist_reward)


def build_rewards(
    args: RewardArguments,
    history: Sequence[Feedback],
    resources: RunResources,
    population: Sequence[Feedback] | None = None,
    replace_saved_history: bool = False,
) -> tuple[RewardFunction, ChecklistReward]:
    """Build a command's reward, and the reward that writes its profiles and checklists.

    Args:
        args: The reward options.
        history: The feedback of `--data`.
        resources: The run's resources.
        population: As in `build_checklist_reward`.
        replace_saved_history: Whether `history` replaces the feedback of the saved reward that writes the
            profiles. Otherwise it only adds the users whom that reward lacks.

    Returns:
        Both rewards. The second is that of the first saved reward, unless `--reward` also has `checklist` or
        `auto`. Otherwise the checklist options specify it.

    Raises:
        InputError: If an option is invalid, or a reward cannot be loaded.
    """
    loaded_rewards = {}
    checklist_reward = None
    if saved_name := find_profile_source(args.reward):
        saved = _load_saved_rewards(saved_name, history, resources.cache, args, replace_saved_history)
        loaded_rewards[saved_name] = saved.reward
        checklist_reward = saved.checklist_reward
    if checklist_reward is None:
        checklist_reward = build_checklist_reward(args, history, resources.cache, population)
    else:
        team_criteria = [*checklist_reward.team_criteria, *load_team_criteria(args.team_criteria or ())]
        checklist_reward.team_criteria = deduplicate_criteria(team_criteria)
        checklist_reward.overrides.update(load_overrides(args.overrides))
    return build_reward(args, checklist_reward, resources, loaded_rewards), checklist_reward


def read_reward_source(name: str) -> str:
    """Identify a reward that has no fingerprint, for the training key.

    Args:
        name: A value of `--reward`.

    Returns:
        For `file.py:name`, the file's source code followed by `name`, so that an edit is detected.
        Otherwise `name`.
    """
    location, _, _ = name.rpartition(":")
    path = Path(location)
    if path.suffix == ".py":
        return path.read_text("utf-8") + name
    return name


def _load_saved_rewards(
    name: str,
    feedback: Sequence[Feedback],
    cache: ResultCache,
    args: RewardArguments,
    replace_history: bool = False,
) -> LoadedRewards:
    """Load a saved reward, and add the `feedback` of the users whom it has never had."""
    return load_rewards(
        name,
        history=feedback if replace_history else None,
        new_users=feedback,
        cache=cache,
        cache_scores=True,
        max_failure_rate=args.max_failure_rate,
        devices=args.expert_devices or None,
        trust_remote_code=args.trust_expert_code,
    )
