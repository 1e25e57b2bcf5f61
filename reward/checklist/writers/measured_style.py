"""Adds measured style preferences to what a language model writes, since a model often overlooks them."""

from collections.abc import Sequence
from dataclasses import replace

from reward.checklist.checklist import Checklist, Criterion, Profile
from reward.checklist.writers.probe import ProbeWriter, describe_style
from reward.checklist.writers.protocol import ChecklistRequest, UserContext, Writer
from reward.hashing import compute_hash
from reward.models.embedding import Embedder
from reward.storage.cache import ResultCache

MAX_STYLE_CRITERIA = 3


class MeasuredStyleWriter:
    """Extends a writer's profiles and checklists with the style features that a user's votes clearly favor.

    Args:
        writer: The writer to extend.
        embedder: The embedder of the probe that separates the effect of style from that of content.
    """

    def __init__(self, writer: Writer, embedder: Embedder) -> None:
        self.writer = writer
        self._probe_writer = ProbeWriter(MAX_STYLE_CRITERIA + 1, embedder)  # one criterion is the probe
        self.fingerprint = compute_hash("measured style", writer.fingerprint, self._probe_writer.fingerprint)

    def profiles(self, user_contexts: Sequence[UserContext], cache: ResultCache) -> list[Profile | None]:
        """Return the writer's profiles, each followed by the user's style preferences."""
        profiles = self.writer.profiles(user_contexts, cache)
        style_criteria = self._find_style_criteria(user_contexts, cache)
        return [
            profile and replace(profile, text=_extend_profile(profile.text, criteria))
            for profile, criteria in zip(profiles, style_criteria, strict=True)
        ]

    def write(self, requests: Sequence[ChecklistRequest], cache: ResultCache) -> list[Checklist | None]:
        """Return the writer's checklists, each followed by the user's style criteria."""
        checklists = self.writer.write(requests, cache)
        style_criteria = self._find_style_criteria([request.person for request in requests], cache)
        return [
            checklist and _extend_checklist(checklist, criteria)
            for checklist, criteria in zip(checklists, style_criteria, strict=True)
        ]

    def release(self) -> None:
        """Free the weights until they are next needed."""
        self.writer.release()
        self._probe_writer.release()

    def _find_style_criteria(self, users: Sequence[UserContext], cache: ResultCache) -> list[list[Criterion]]:
        requests = {}
        for index, user in enumerate(users):
            if user.votes.items or user.votes.ratings:
                requests[index] = ChecklistRequest(UserContext(user.votes), query="")
        style_criteria: list[list[Criterion]] = [[] for _ in users]
        checklists = self._probe_writer.write(list(requests.values()), cache)
        for index, checklist in zip(requests, checklists, strict=True):
            if checklist is not None:
                style_criteria[index] = [criterion for criterion in checklist.criteria if criterion.measure]
        return style_criteria


def _extend_profile(profile: str, criteria: Sequence[Criterion]) -> str:
    return f"{profile} {describe_style(criteria)}".strip()


def _extend_checklist(checklist: Checklist, criteria: Sequence[Criterion]) -> Checklist:
    return replace(
        checklist,
        criteria=(*checklist.criteria, *criteria),
        profile=_extend_profile(checklist.profile, criteria),
    )
