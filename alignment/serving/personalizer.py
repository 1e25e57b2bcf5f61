"""The policy server's use of the run's reward: writing profiles and checklists, and scoring candidates."""

from collections.abc import Sequence
from dataclasses import replace

from alignment.inference.user_table import FileVersion
from alignment.scoring.scorer import Scorer, Task
from alignment.serving.user_store import ServedProfile, UserStore
from alignment.storage.provenance import can_quote_population
from alignment.update.lineage_deletion import LineageDeletion, delete_user_from_lineage
from reward import ChecklistReward
from reward.chat import Chat, format_transcript
from reward.checklist.prompts import remove_profile
from reward.checklist.writers.open_criteria import OpenCriteriaWriter
from reward.checklist.writers.protocol import ChecklistRequest, UserContext, create_user_context
from reward.contract import RewardFunction
from reward.data import Feedback, Query, Statement
from reward.data.records import is_profile
from reward.data.window import PreferenceWindow
from reward.errors import JudgmentError
from reward.models.embedding import Embedder
from reward.models.memory import ModelMemoryManager
from reward.saving.loading import load_checklist_reward, load_rewards


class Personalizer:
    """Applies the run's reward to one user at a time. Call its methods in the server's worker thread.

    The reward is loaded on first use, without any user's feedback, which each call reads from `store`.

    Args:
        store: The run's users.
        trust_remote_code: As in `load_reward`.
    """

    def __init__(self, store: UserStore, trust_remote_code: bool = False) -> None:
        self._store = store
        self._trust_remote_code = trust_remote_code
        self._memory = ModelMemoryManager()
        self._run_version: list[FileVersion | None] = []
        self._checklist_reward: ChecklistReward | None = None
        self._reward: RewardFunction | None = None

    def add_feedback(self, user_id: str, feedback: Sequence[Feedback]) -> bool:
        """Store a user's feedback, and write their profile again.

        Returns:
            Whether the profile changed.

        Raises:
            ForgottenUserError: If the user was deleted. Nothing is stored.
            JudgmentError: If no profile can be written. The feedback is stored.
            RunInUseError: If another command is using the run's directory.
        """
        previous_text = self._store.read_profile(user_id).text
        self._store.add_feedback(user_id, feedback)
        return self.update_profile(user_id).text != previous_text

    def correct_profile(self, user_id: str, text: str) -> None:
        """Replace a user's profile. Only feedback that is posted later adds to it."""
        self._store.add_feedback(user_id, [Statement(user_id, [], text, "profile")], is_correction=True)
        self.update_profile(user_id)

    def forget_user(self, user_id: str) -> LineageDeletion:
        """Delete a user as `personal-align forget` does. A deletion can be repeated.

        Raises:
            UnknownUserError: If no run of the lineage references the user, and they were not deleted before.
            RunInUseError: If another command is using the run's directory.
        """
        self._unload_rewards()
        with self._store.lock_directory():
            is_repeated = self._store.is_forgotten(user_id)
            return delete_user_from_lineage(self._store.run, user_id, allow_absent=is_repeated)

    def update_profile(self, user_id: str) -> ServedProfile:
        """Return a user's profile, after writing and storing it if it is stale.

        Raises:
            JudgmentError: If the writer fails.
            RunInUseError: If another command is using the run's directory.
        """
        stored_profile = self._store.read_profile(user_id)
        if not stored_profile.is_stale:
            return stored_profile
        text, quotes_population = self._write_profile(user_id)
        profile = ServedProfile(text, "feedback", stored_profile.key)
        self._store.save_profile(user_id, profile, quotes_population)
        return profile

    def build_task(self, user_id: str | None, chat: Chat, profile: str) -> tuple[Task, Scorer]:
        """Write a user's checklist for a prompt, from all their feedback, including any on that prompt.

        Args:
            user_id: The user, or None for the population.
            chat: The prompt.
            profile: The profile that the policy gets.

        Returns:
            The task, and a scorer with the run's reward.

        Raises:
            JudgmentError: If the writer fails.
        """
        reward, checklist_reward = self._load_rewards()
        user = self._build_user_context(user_id, checklist_reward)
        prompt = remove_profile(chat)
        request = ChecklistRequest(user, format_transcript(prompt))
        checklist = checklist_reward.write_user_checklist(user_id, request)
        if checklist is None:
            raise JudgmentError("No checklist could be written for this prompt. Retry the request.")
        columns = {"history": [record.to_dict() for record in user.votes.feedback]}  # A fusion reads it.
        task = Task(Query(user_id, prompt), replace(checklist, profile=profile), columns)
        return task, Scorer(reward, checklist_reward)

    def _write_profile(self, user_id: str) -> tuple[str, bool]:
        """Return a user's profile, and whether it can quote the population's feedback."""
        feedback = self._store.load_feedback(user_id)
        if len(feedback) == 1 and isinstance(feedback[0], Statement) and is_profile(feedback[0]):
            return feedback[0].text, False
        checklist_reward = self._load_checklist_reward()
        user = self._build_user_context(user_id, checklist_reward)
        # Even in a run without open criteria, a stated profile must not hide the feedback that follows it.
        writer = OpenCriteriaWriter(checklist_reward.writer, Embedder(), split_clauses=False)
        [profile] = writer.profiles([user], checklist_reward.cache)
        if profile is None:
            raise JudgmentError("The feedback is stored, but no profile could be written. Retry the request.")
        has_votes = bool(user.votes.items or user.votes.ratings)
        return profile.text, not has_votes and can_quote_population(checklist_reward.writer)

    def _build_user_context(self, user_id: str | None, checklist_reward: ChecklistReward) -> UserContext:
        has_override = bool(checklist_reward.get_override_profile(user_id))
        feedback = [] if user_id is None else self._store.load_feedback(user_id, has_override)
        window = PreferenceWindow.from_latest(feedback, checklist_reward.history.max_per_user)
        return create_user_context(window, checklist_reward.history.get_population_history())

    def _load_checklist_reward(self) -> ChecklistReward:
        """Profiles need only this reward, so feedback works while a remote reward is unavailable."""
        self._unload_outdated_rewards()
        if self._checklist_reward is None:
            self._checklist_reward = load_checklist_reward(self._store.run, history=(), max_failure_rate=1.0)
            self._memory.activate(self._checklist_reward)
        return self._checklist_reward

    def _load_rewards(self) -> tuple[RewardFunction, ChecklistReward]:
        self._unload_outdated_rewards()
        if self._reward is None or self._checklist_reward is None:
            # One request's failures must not fail the requests of other users.
            rewards = load_rewards(
                self._store.run, history=(), max_failure_rate=1.0, trust_remote_code=self._trust_remote_code
            )
            self._reward = rewards.reward
            self._checklist_reward = rewards.checklist_reward or self._load_checklist_reward()
            self._memory.activate(self._reward, self._checklist_reward)
        return self._reward, self._checklist_reward

    def _unload_outdated_rewards(self) -> None:
        """A reward has the population sample in memory, from which `forget` may have deleted a user."""
        run_version = self._store.get_run_version()
        if run_version != self._run_version:
            self._unload_rewards()
            self._run_version = run_version

    def _unload_rewards(self) -> None:
        self._memory.release_all()
        self._reward = None
        self._checklist_reward = None
