"""`load_reward`: any reward from a saved directory, a run, a fusion or a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reward.checklist.reward import ChecklistReward
from reward.contract import RewardFunction, TrlReward
from reward.data.sources import Source
from reward.errors import InputError
from reward.functions import find_checklist_reward
from reward.fusion.reward import FusionReward
from reward.fusion.serialization import CONFIG_NAME
from reward.mixed import MixedReward
from reward.network import is_url
from reward.saving.component_loader import ComponentLoader, LoadOptions, import_trusted_reward
from reward.saving.layout import MANIFEST_FILE, find_reward_directory, has_reward_options, is_stored_reward
from reward.saving.manifest import ChecklistOptions
from reward.saving.references import is_reference
from reward.saving.released_run import read_population, recover_feedback
from reward.saving.stored_feedback import load_optional_feedback
from reward.serving.remote import RemoteReward
from reward.serving.vote_store import VoteStore
from reward.storage.artifacts import resolve_model_directory
from reward.storage.atomic_io import read_json
from reward.storage.cache import ResultCache
from reward.storage.run_config import CONFIG_FILE, read_resolved_config
from reward.team_reward import apply_team_criteria

# The options that release 0.1 did not have, with the values that give its behavior.
RELEASED_DEFAULTS: dict[str, Any] = {"open_criteria": False, "quality_floor": False}
CONFIG_OPTIONS = (
    *ChecklistOptions.model_fields,
    *RELEASED_DEFAULTS,
    "judge",
    "judge_kind",
    "writer",
    "overrides",
    "max_failure_rate",
)


@dataclass(frozen=True)
class LoadedRewards:
    """A reward, and the reward that writes its users' profiles and checklists, if it has one."""

    reward: RewardFunction
    checklist_reward: ChecklistReward | None


def load_reward(
    path_or_url: str | Path,
    history: Source | None = None,
    *,
    cache: str | Path | ResultCache | None = None,
    max_failure_rate: float | None = None,
    devices: Sequence[str] | None = None,
    locations: Mapping[str, str] | None = None,
    objects: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a reward of any kind, with its users' feedback. Model weights load on first use.

    Args:
        path_or_url: A directory that `save_pretrained` wrote; a run's output directory, for the reward that
            the run used; a fusion's directory or Hub name; or the URL of a reward server.
        history: Feedback that replaces the stored feedback, which is then not read. The population does not
            change. To add feedback instead, call `add_votes` on the result.
        cache: As in `ChecklistReward`.
        max_failure_rate: Replaces the stored limit of the reward and of its components.
        devices: One device per expert of a fusion.
        locations: The new name of each model or server that has moved, by its name in `reward.json`.
        objects: The Python objects that could not be stored, such as a custom judge, by their key in
            `reward.json`.
        trust_remote_code: Whether to import the reward functions that the files name, and to let an expert
            run custom modeling code.

    Returns:
        The reward function, of the class that was saved.

    Raises:
        InputError: If there is no reward at `path_or_url`, its files are damaged or have a newer format, or
            a model or object that it needs is unavailable.

    Example:
        ```python
        from reward import load_reward

        reward = load_reward("runs/dpo")
        rewards = reward(["How do I make tea?"], ["1. Boil water."], user_id=["likes-lists"])
        ```
    """
    options = create_load_options(
        history,
        cache,
        max_failure_rate=max_failure_rate,
        devices=devices,
        locations=locations or {},
        objects=objects or {},
        trust_remote_code=trust_remote_code,
    )
    return _load_rewards(path_or_url, options, needs_checklist=False).reward


def load_rewards(path_or_url: str | Path, history: Source | None = None, **kwargs: Any) -> LoadedRewards:
    """Load a reward and the writer of its profiles, which share their models. See `load_reward`."""
    return _load_rewards(path_or_url, create_load_options(history, **kwargs), needs_checklist=True)


def load_checklist_reward(path: str | Path, history: Source | None = None, **kwargs: Any) -> ChecklistReward:
    """Load only the writer of a run's profiles, whatever its reward was. See `load_reward`.

    Raises:
        InputError: If `path` is neither a run nor a saved reward that has a `ChecklistReward`.
    """
    options = create_load_options(history, **kwargs)
    if directory := find_reward_directory(path):
        loader = ComponentLoader(directory, options)
        if loader.manifest.checklist_reward is not None:
            return loader.load_component(loader.manifest.checklist_reward)
    elif has_reward_options(path):
        return _build_configured_checklist(Path(path), options)
    raise InputError(f"{path} has no checklist reward. Pass the --output_dir of a dpo or grpo run.")


def create_load_options(
    history: Source | None = None, cache: str | Path | ResultCache | None = None, **kwargs: Any
) -> LoadOptions:
    """Convert the arguments of `load_reward`, so that all components share the feedback and the cache."""
    feedback = None if history is None else load_optional_feedback(history)
    shared_cache = cache if isinstance(cache, ResultCache) else ResultCache(cache)
    return LoadOptions(history=feedback, cache=shared_cache, **kwargs)


def _load_rewards(path_or_url: str | Path, options: LoadOptions, needs_checklist: bool) -> LoadedRewards:
    if is_url(path_or_url):
        return LoadedRewards(_connect_to_server(str(path_or_url), options), None)
    if directory := find_reward_directory(path_or_url):
        loader = ComponentLoader(directory, options)
        checklist_index = loader.manifest.checklist_reward if needs_checklist else None
        checklist_reward = None if checklist_index is None else loader.load_component(checklist_index)
        rewards = LoadedRewards(loader.load_component(loader.manifest.reward), checklist_reward)
    elif has_reward_options(path_or_url):
        rewards = _build_configured_rewards(Path(path_or_url), options)
    else:
        reward = _load_fusion(path_or_url, options.history, options)
        return LoadedRewards(reward, find_checklist_reward(reward))
    if isinstance(rewards.reward, TrlReward):
        rewards.reward.source_directory = Path(path_or_url).resolve()
    return rewards


def _get_failure_limit(options: LoadOptions) -> dict[str, Any]:
    return {} if options.max_failure_rate is None else {"max_failure_rate": options.max_failure_rate}


def _connect_to_server(url: str, options: LoadOptions) -> RemoteReward:
    return RemoteReward(options.locations.get(url, url), columns=None, **_get_failure_limit(options))


def _load_fusion(
    path: str | Path, history: Source | None, options: LoadOptions, **kwargs: Any
) -> FusionReward:
    model_directory = Path(resolve_model_directory(path))
    is_local = isinstance(path, Path) or Path(path).is_absolute() or Path(path).exists()
    if is_local and not (model_directory / CONFIG_NAME).is_file():
        raise InputError(
            f"{path} is not a reward: it has no {MANIFEST_FILE} or {CONFIG_NAME}. Pass a directory that "
            "`save_pretrained` wrote, or the --output_dir of train-fusion or of a command that has --reward."
        )
    return FusionReward.from_pretrained(
        path,
        history or None,
        devices=options.devices,
        locations=options.locations,
        trust_remote_code=options.trust_remote_code,
        cache=options.cache,
        **_get_failure_limit(options),
        **kwargs,
    )


def _build_configured_checklist(directory: Path, options: LoadOptions) -> ChecklistReward:
    """Build the checklist reward of a run that saved none, from its `config.yaml`."""
    config = RELEASED_DEFAULTS | read_resolved_config(directory, ["judge", "writer"])
    kwargs = {name: config[name] for name in CONFIG_OPTIONS if config.get(name) is not None}
    for name in kwargs.keys() & {"judge", "writer"}:
        kwargs[name] = options.locations.get(kwargs[name], kwargs[name])
    if options.history is None:
        feedback = recover_feedback(directory)
        added_feedback = options.select_new_feedback(feedback, directory)
        kwargs |= {
            "history": [*feedback, *added_feedback],
            "population": feedback if added_feedback else None,
        }
    else:
        kwargs |= {"history": options.history, "population": read_population(directory)}
    kwargs |= _get_failure_limit(options)
    reward = ChecklistReward(
        **kwargs, dtype=config.get("judge_dtype"), cache=options.cache, cache_scores=options.cache_scores
    )
    if options.history is None and "port" in config:  # The run is a reward server's.
        reward.history.add(VoteStore(directory / "votes").load_feedback())
    return reward


def _read_selected_reward(directory: Path) -> str | None:
    path = directory / "results.json"
    return read_json(path).get("auto", {}).get("selected") if path.exists() else None


def _build_configured_rewards(directory: Path, options: LoadOptions) -> LoadedRewards:
    """Build the rewards of a run that saved none, from its `config.yaml`."""
    config = read_resolved_config(directory)
    if "auto" in config["reward"] and _read_selected_reward(directory) != "checklist":
        raise InputError(
            f"The run in {directory} used --reward auto, and did not save the reward that it selected. "
            f"Repeat it with --config {directory / CONFIG_FILE}, or pass the directory of a dpo or grpo run."
        )
    if len(config["reward"]) == 1 and is_stored_reward(config["reward"][0]):
        return _load_rewards(config["reward"][0], options, needs_checklist=True)
    checklist_reward = _build_configured_checklist(directory, options)
    feedback = checklist_reward.history.feedback
    rewards: list[RewardFunction] = []
    for name in config["reward"]:
        if name in ("auto", "checklist"):
            rewards.append(checklist_reward)
        elif is_url(name):
            rewards.append(_connect_to_server(name, options))
        elif is_stored_reward(name):
            rewards.append(_load_rewards(name, options, needs_checklist=False).reward)
        elif is_reference(name):
            rewards.append(import_trusted_reward(name, directory, options))
        else:
            quality_floor = checklist_reward.quality_floor or False
            rewards.append(_load_fusion(name, feedback, options, quality_floor=quality_floor))
    reward = rewards[0]
    if len(rewards) > 1:
        weights = config.get("mix_weights") or None
        mixed_reward = MixedReward(rewards, weights, max_failure_rate=checklist_reward.max_failure_rate)
        reward = mixed_reward.calibrate_on_feedback(feedback)
    return LoadedRewards(apply_team_criteria(reward, checklist_reward), checklist_reward)
