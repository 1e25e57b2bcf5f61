"""Calling and naming any function with TRL's reward signature, whether or not it is a `TrlReward`."""

import asyncio
import inspect
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from reward.contract import RewardFunction, TrlReward
from reward.errors import InputError
from reward.explanation import Explanation

if TYPE_CHECKING:
    from reward.checklist.reward import ChecklistReward

NON_FINITE_REWARD_FAILURE = "it gave no number"
RESERVED_ARGUMENTS = ("self", "prompts", "completions")  # Columns with these names cannot reach a reward.


def find_checklist_reward(reward: RewardFunction) -> ChecklistReward | None:
    """Return the `ChecklistReward` that `reward` is or contains, if any."""
    return reward.checklist_reward if isinstance(reward, TrlReward) else None


def get_reward_name(reward: RewardFunction) -> str:
    """Return the name of a function, a `functools.partial` or a callable object, as TRL logs it."""
    function = getattr(reward, "func", reward)
    return getattr(function, "__name__", type(reward).__name__)


def call_reward_function(
    reward: RewardFunction,
    prompts: Sequence[Any],
    completions: Sequence[Any],
    include_details: bool,
    /,
    **columns: Any,
) -> list[Explanation]:
    """Call a `TrlReward`, or any synchronous or asynchronous function with TRL's reward signature.

    Args:
        reward: The reward function.
        prompts: One prompt per completion.
        completions: The completions.
        include_details: If false, a `TrlReward` may omit details that are expensive to compute.
        **columns: Passed to `reward`, except those named in `RESERVED_ARGUMENTS`.

    Returns:
        One explanation per completion. A value of None, NaN or infinity is a failure.

    Raises:
        InputError: If `reward` needs a missing column, or does not return one value per completion.
    """
    columns = {name: values for name, values in columns.items() if name not in RESERVED_ARGUMENTS}
    if isinstance(reward, TrlReward):
        return reward.compute_explanations(prompts, completions, include_details, columns)
    _check_signature(reward, ["prompts", "completions", *columns])
    values = reward(prompts=prompts, completions=completions, **columns)
    if inspect.iscoroutine(values):
        # The calling thread may already have a running event loop.
        with ThreadPoolExecutor(max_workers=1) as executor:
            values = executor.submit(asyncio.run, values).result()
    if len(values) != len(prompts):
        raise InputError(
            f"{get_reward_name(reward)} returned {len(values)} values for {len(prompts)} completions. "
            "A reward function must return one value per completion."
        )
    return [_build_explanation(value) for value in values]


def _check_signature(reward: RewardFunction, argument_names: Sequence[str]) -> None:
    try:
        inspect.signature(reward, follow_wrapped=False).bind(**dict.fromkeys(argument_names))
    except TypeError as error:
        raise InputError(
            f"{get_reward_name(reward)} cannot be called: {error}. A reward function receives `prompts`, "
            "`completions` and each column as keyword arguments. Add the column, or accept `**kwargs`."
        ) from None
    except ValueError:  # Some extension types have no signature.
        return


def _build_explanation(value: float | None) -> Explanation:
    if value is None or not math.isfinite(value):
        return {"reward": None, "failure": NON_FINITE_REWARD_FAILURE, "cuts": []}
    return {"reward": float(value), "failure": None, "cuts": []}
