"""`personal-align serve`: serve a reward over HTTP, so that many ranks share one copy of its models."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from alignment.config.arguments import DataArguments, OutputArguments, RewardArguments, define_option
from alignment.config.parser import parse_command
from alignment.data.forgotten import remove_forgotten_users
from alignment.data.loading import load_votes
from alignment.run.context import RunContext
from alignment.scoring.scorer import Scorer
from alignment.storage.output_directory import VOTES_DIRECTORY
from reward import MixedReward
from reward.contract import RewardFunction, TrlReward
from reward.functions import call_reward_function
from reward.saving.layout import is_stored_reward
from reward.serving.base_server import read_token, run_app
from reward.serving.limits import DEFAULT_MAX_FIELD_CHARACTERS
from reward.serving.remote import TOKEN_ENV_VAR
from reward.serving.server import create_app
from reward.serving.vote_store import VoteStore
from reward.storage.forgotten_users import ForgottenUsers


@dataclass
class ServerArguments:
    """The address and the request limits of the server."""

    host: str = define_option(
        "127.0.0.1", f"Address to bind. A non-loopback address requires a bearer token in {TOKEN_ENV_VAR}."
    )
    port: Annotated[int, Field(ge=1, le=65535)] = define_option(8765, "Port to bind.")
    max_body_mib: PositiveInt = define_option(32, "Maximum request body in MiB; HTTP 413 above it.")
    max_queued_rows: PositiveInt = define_option(4096, "Maximum rows in the queue; HTTP 429 above it.")
    max_field_characters: PositiveInt = define_option(
        DEFAULT_MAX_FIELD_CHARACTERS, "Maximum length of a prompt or response. A longer one gets no reward."
    )


@dataclass(frozen=True)
class ServeOptions:
    """The argument groups of `serve`."""

    data: DataArguments
    reward: RewardArguments
    server: ServerArguments
    output: OutputArguments


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Serve the reward until the process is stopped.

    Args:
        argv: The command's flags.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option or a row is invalid, or `--host` requires a token that is not set.
    """
    config = parse_command("serve", ServeOptions, argv)
    server_args = config.options.server
    token = read_token(server_args.host)
    reward_directories = [Path(name) for name in config.options.reward.reward if is_stored_reward(name)]
    record_directories = [Path(config.options.output.output_dir), *reward_directories]
    forgotten_users = ForgottenUsers.load(*record_directories)
    inputs = load_votes(config.options.data)
    remove_forgotten_users(inputs, forgotten_users)
    context = RunContext(config, inputs)
    context.cache.progress = False  # Otherwise every request for a new prompt prints a progress bar.
    # Each client enforces its own failure limit, so one client's failures must not stop the server.
    reward_args = replace(config.options.reward, max_failure_rate=1.0)
    scorer = Scorer.from_arguments(reward_args, context.inputs.feedback, context.resources)
    vote_store = VoteStore(context.output.path / VOTES_DIRECTORY)
    _restore_votes(scorer.reward, vote_store, forgotten_users)

    with scorer.disable_score_cache():
        _warm_up_reward(scorer.reward)
        url = f"http://{server_args.host}:{server_args.port}"
        results = context.finish({"port": server_args.port}, f"Serving on {url}")
        app = create_app(
            scorer.reward,
            token,
            max_body_bytes=server_args.max_body_mib * 2**20,
            max_queued_rows=server_args.max_queued_rows,
            save_votes=vote_store.save_feedback,
            max_field_characters=server_args.max_field_characters,
            record_directories=record_directories,
        )
        run_app(app, server_args.host, server_args.port)
    return results


def _restore_votes(reward: RewardFunction, vote_store: VoteStore, forgotten_users: ForgottenUsers) -> None:
    """Add the feedback that clients posted before the server restarted."""
    feedback = [record for record in vote_store.load_feedback() if record.user_id not in forgotten_users]
    if feedback and isinstance(reward, TrlReward):
        reward.add_votes(feedback)


def _warm_up_reward(reward: RewardFunction) -> None:
    """Load the weights now, so that an invalid model fails at startup and not on the first request."""

    def score_example() -> None:
        checklist = ["The response is polite."]
        for component in _list_model_rewards(reward):
            call_reward_function(
                component, ["Hello."], ["Hello."], False, checklist=[checklist], user_id=[None]
            )

    with ThreadPoolExecutor(1) as executor:  # A temporary thread, so that its OpenMP threads exit with it.
        executor.submit(score_example).result()


def _list_model_rewards(reward: RewardFunction) -> list[TrlReward]:
    """Omit plain functions, which may need columns that only a client has."""
    components = reward.rewards if isinstance(reward, MixedReward) else [reward]
    return [component for component in components if isinstance(component, TrlReward)]
