"""What best-of-N and refinement need from a policy."""

from collections.abc import Sequence
from typing import Protocol

from reward.chat import Chat
from reward.models.protocol import Generation


class CompletionSampler(Protocol):
    """A `Sampler`, or the upstream of the policy server."""

    def is_within_limit(self, chat: Chat) -> bool:
        """Return False if `chat` is known to be too long."""

    def generate_completions(self, prompts: Sequence[tuple[Chat, str]], n: int) -> list[list[Generation]]:
        """Sample `n` completions for each pair of a prompt and a profile."""

    def generate_continuations(self, chats: Sequence[Chat], attempt: int) -> Sequence[Generation | None]:
        """Sample the next message of each chat, or None if it is too long. `attempt` changes the seed."""
