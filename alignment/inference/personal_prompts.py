"""Prompts for a trained policy at serving time, with the user's profile in the system message.

The rewards and their models are imported only when a profile must be written from new votes.
"""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alignment.inference.prompt_format import PromptArguments, PromptFormat
from alignment.inference.user_table import UserTable
from alignment.storage.output_directory import PROFILES_FILE, read_run_file
from reward.chat import Chat
from reward.checklist.prompts import with_profile
from reward.data import fields, load_feedback
from reward.data.history import PreferenceWindow
from reward.data.sources import Source
from reward.errors import InputError, JudgmentError
from reward.tool_use import attach_tools

if TYPE_CHECKING:
    from reward import ChecklistReward


class RunProfiles:
    """The profiles that a `dpo` or `grpo` run wrote. Each is read when it is needed.

    Args:
        run: The run's output directory.

    Raises:
        InputError: If the directory has no profiles, or has an unsupported format.
    """

    def __init__(self, run: Path) -> None:
        if not (run / PROFILES_FILE).exists():
            raise InputError(
                f"`run` directory {run} has no profiles.jsonl. Pass the --output_dir of a dpo or grpo run."
            )
        read_run_file(run)
        self._table = UserTable(run, PROFILES_FILE)

    @property
    def is_indexed(self) -> bool:
        """Whether the next lookup needs no pass over the file."""
        return self._table.is_indexed

    def find_profile(self, user_id: str | None) -> str | None:
        """Return a user's profile, or None if the run has none. A `user_id` of None is the population."""
        rows = self._table.find_rows(user_id)
        return rows[-1]["profile"] if rows else None

    def get_profile(self, user_id: str | None) -> str:
        """Return a user's profile, or else the population's."""
        profile = self.find_profile(user_id)
        return (self.find_profile(None) or "") if profile is None else profile


class PersonalPrompts:
    """Builds prompts from the profiles of a `dpo` or `grpo` run. Only a new user's `votes` need a model.

    Args:
        run: The run's `--output_dir`.

    Raises:
        InputError: If the directory has no profiles, or they are damaged or have an unsupported format.
    """

    def __init__(self, run: str | Path) -> None:
        self.run = Path(run)
        self._profiles = RunProfiles(self.run)
        self._profiles.find_profile(None)  # Detects a damaged file.
        self._prompt_format = PromptFormat(self.run)

    def messages(
        self, prompt: str | Chat, user_id: Any = None, votes: Source | None = None, tools: Any = None
    ) -> Chat:
        """Build the messages in the format that the policy was trained on, for `apply_chat_template`.

        Args:
            prompt: A user message, or a chat, which may have tool calls and end with a tool result.
            user_id: As in `profile`.
            votes: As in `profile`.
            tools: The JSON schemas of the tools that the policy may call. Pass them to
                `apply_chat_template` too: they are in the messages only if the template has no tool format.

        Returns:
            The chat, with the profile in its system message and with special tokens escaped. If the
            policy's chat template has no system role, the profile is in the first user message. If it has
            no tool format, definitions, calls and results are text.

        Raises:
            InputError: If `prompt`, `votes` or `tools` is invalid.
            JudgmentError: If no profile can be written from `votes`.
        """
        messages, _ = self._prompt_format.format_chat(self._build_chat(prompt, user_id, votes, tools))
        return messages

    def build_request(
        self, prompt: str | Chat, user_id: Any = None, votes: Source | None = None, tools: Any = None
    ) -> PromptArguments:
        """Build the same prompt for an OpenAI-compatible server, with the arguments and errors of `messages`.

        Returns:
            Keyword arguments of `client.chat.completions.create`: `messages` and, where needed, `tools` and
            an `extra_body` that disables thinking.
        """
        return self._prompt_format.build_arguments(self._build_chat(prompt, user_id, votes, tools))

    def profile(self, user_id: Any = None, votes: Source | None = None) -> str:
        """Return a user's profile.

        Args:
            user_id: A user of the run. A user with no profile and no `votes` gets the population's.
            votes: Feedback in any form that `--data` takes. If there is any, a profile is written from
                it, and `user_id` is ignored.

        Returns:
            The profile's text.

        Raises:
            InputError: If `votes` is invalid.
            JudgmentError: If no profile can be written from `votes`.
        """
        if votes is None or (isinstance(votes, list) and not votes):
            return self._profiles.get_profile(fields.parse_user_id(user_id))
        return self._write_profile(votes)

    def _build_chat(self, prompt: str | Chat, user_id: Any, votes: Source | None, tools: Any) -> Chat:
        try:
            chat = attach_tools(fields.parse_prompt(prompt), tools)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        return with_profile(chat, self.profile(user_id, votes))

    def _write_profile(self, votes: Source) -> str:
        from reward.checklist.writers.protocol import create_user_context

        history = self._checklist_reward.history
        feedback = load_feedback(votes)
        user_history = PreferenceWindow.from_latest(feedback, history.max_per_user)
        user_context = create_user_context(user_history, history.get_population_history())
        [profile] = self._checklist_reward.write_profiles([user_context])
        if profile is None:
            raise JudgmentError(
                f"No profile could be written from the {len(feedback)} rows of `votes`. "
                "Retry, or omit `votes` to use a stored profile."
            )
        return profile.text

    @cached_property
    def _checklist_reward(self) -> ChecklistReward:
        """A reward with the run's writer and population. Profiles need nothing else."""
        from reward.saving.loading import load_checklist_reward

        return load_checklist_reward(self.run, history=())
