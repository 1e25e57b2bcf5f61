"""References to reward functions, as `module:name` or `file.py:name`."""

import pkgutil
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from reward.errors import InputError

IMPORT_ERRORS = (ImportError, AttributeError, KeyError, OSError, ValueError)

# What `import_reward` has returned, by object ID. The entry keeps the object alive, so its ID is not reused.
_imported_rewards: dict[int, tuple[object, str]] = {}


def is_reference(name: str) -> bool:
    """Return whether `name`, which is not a URL, is a reference rather than a path or a Hub name."""
    return ":" in name and not Path(name).exists()


def import_reward(reference: str) -> Any:
    """Import a reward function.

    Args:
        reference: `module:name` or `file.py:name`.

    Returns:
        The callable.

    Raises:
        InputError: If it cannot be imported, or is not callable.
    """
    location, _, attribute = reference.rpartition(":")
    is_file = location.endswith(".py")
    try:
        reward = runpy.run_path(location)[attribute] if is_file else pkgutil.resolve_name(reference)
    except IMPORT_ERRORS as error:
        raise InputError(
            f"Cannot load the reward {reference} ({error!r}). Pass --reward as module:name or file.py:name."
        ) from None
    if not callable(reward):
        raise InputError(
            f"The reward {reference} is not callable: its type is {type(reward).__name__}. "
            "Pass --reward the name of a reward function."
        )
    absolute_reference = f"{Path(location).resolve()}:{attribute}" if is_file else reference
    _imported_rewards[id(reward)] = (reward, absolute_reference)
    return reward


def find_reference(function: object) -> str | None:
    """Return a reference with which another process can import `function`, or None if there is none."""
    if id(function) in _imported_rewards:
        return _imported_rewards[id(function)][1]
    module_name = getattr(function, "__module__", None)
    if module_name == "__main__" or module_name not in sys.modules:
        return None
    reference = f"{module_name}:{getattr(function, '__qualname__', '')}"
    with suppress(*IMPORT_ERRORS):
        if pkgutil.resolve_name(reference) is function:
            return reference
    return None


def is_imported(reference: str) -> bool:
    """Return whether this process has already run the code of the module or file that `reference` names."""
    imported_references = {imported_reference for _, imported_reference in _imported_rewards.values()}
    return reference in imported_references or reference.rpartition(":")[0] in sys.modules
