"""Combines what users state, in their own words, with the checklist that their votes give."""

from collections.abc import Sequence
from dataclasses import replace

from reward.checklist.checklist import Checklist, Criterion, Profile
from reward.checklist.feedback_text import StatedSentence, has_unread_comment, list_stated_sentences
from reward.checklist.statements import build_statement_criteria, is_about_form
from reward.checklist.style import get_feature_name
from reward.checklist.writers.measured_style import MeasuredStyleWriter
from reward.checklist.writers.probe import remove_styles
from reward.checklist.writers.prompted import PromptedWriter
from reward.checklist.writers.protocol import ChecklistRequest, UserContext, Writer
from reward.hashing import compute_hash
from reward.models.embedding import Embedder
from reward.models.truncation import truncate_middle
from reward.storage.cache import ResultCache

ALGORITHM_VERSION = 3  # part of the fingerprint
MAX_SENTENCES = 256
MAX_STATED_CRITERIA = 24
MAX_PROFILE_REMARKS = 8  # the newest
MIN_QUERY_COSINE = 0.14
MIN_SHARE_OF_BEST_COSINE = 0.5
MIN_GENERAL_COSINE = 0.4
QUERY_LENGTH = 1000
# A self-description that is close to one of these bears on every query.
GENERAL_DESCRIPTIONS = (
    "I prefer a certain writing style and tone.",
    "I like simple language and clear explanations.",
    "I like humor and jokes.",
    "I prefer formal, polite wording.",
    "I want direct, blunt, honest feedback.",
    "I like examples and analogies.",
    "I want sources and citations.",
    "I prefer short text without details.",
    "I am a beginner.",
    "I am an expert.",
    "English is not my native language.",
    "I use metric units.",
)


def remove_overridden_measures(criteria: Sequence[Criterion]) -> list[Criterion]:
    """Keep only the first criterion on each style feature, so that two never ask for opposites."""
    first_by_subject: dict[tuple[str, str], Criterion] = {}
    for criterion in criteria:
        subject = (get_feature_name(criterion.measure), "") if criterion.measure else ("", criterion.key)
        first_by_subject.setdefault(subject, criterion)
    return list(first_by_subject.values())


class OpenCriteriaWriter:
    """Turns a user's statements into criteria, and adds those that another writer derives from votes.

    The population's votes are used only where the user has neither votes nor a statement that bears on the
    query.

    Args:
        vote_writer: The writer for votes. It is not given the stated profile. A prompted writer is
            extended with measured style criteria.
        embedder: Compares statements with queries.
        split_clauses: Whether the judge needs a statement's likes and dislikes as separate criteria.
    """

    def __init__(self, vote_writer: Writer, embedder: Embedder, *, split_clauses: bool) -> None:
        if isinstance(vote_writer, PromptedWriter):
            vote_writer = MeasuredStyleWriter(vote_writer, embedder)
        self.vote_writer = vote_writer
        self.embedder = embedder
        self.split_clauses = split_clauses
        self.fingerprint = compute_hash(
            "open", ALGORITHM_VERSION, vote_writer.fingerprint, embedder.fingerprint, split_clauses
        )

    def profiles(self, user_contexts: Sequence[UserContext], cache: ResultCache) -> list[Profile | None]:
        """Return each user's statements, followed by the profile that their votes give."""
        voters = [_remove_profile(user) for user in user_contexts if _uses_vote_profile(user)]
        vote_profiles = iter(self.vote_writer.profiles(voters, cache))
        profiles: list[Profile | None] = []
        for user in user_contexts:
            profile = next(vote_profiles) if _uses_vote_profile(user) else Profile("")
            profiles.append(profile and replace(profile, text=_join_profile(user, profile.text)))
        return profiles

    def write(self, requests: Sequence[ChecklistRequest], cache: ResultCache) -> list[Checklist | None]:
        """Return each request's stated criteria, followed by those that the votes give."""
        stated_checklists = [self._write_stated_checklist(request) for request in requests]
        vote_requests = {}
        for index, (request, stated) in enumerate(zip(requests, stated_checklists, strict=True)):
            if _has_votes(request.person) or not stated.criteria:
                vote_requests[index] = replace(request, person=_remove_profile(request.person))
        written = self.vote_writer.write(list(vote_requests.values()), cache)
        vote_checklists = dict(zip(vote_requests, written, strict=True))
        return [
            _merge_checklists(request.person, stated, vote_checklists.get(index, Checklist(())))
            for index, (request, stated) in enumerate(zip(requests, stated_checklists, strict=True))
        ]

    def release(self) -> None:
        """Free the weights until they are next needed."""
        self.vote_writer.release()
        self.embedder.release()

    def _write_stated_checklist(self, request: ChecklistRequest) -> Checklist:
        sentences = list_stated_sentences(request.person)
        criteria: list[Criterion] = []
        for sentence in self._select_relevant(sentences[:MAX_SENTENCES], request.query):
            criteria += _build_criteria(sentence, self.split_clauses)
        criteria = remove_overridden_measures(criteria)
        cuts = []
        if len(sentences) > MAX_SENTENCES or len(criteria) > MAX_STATED_CRITERIA:
            cuts.append("profile")
        if has_unread_comment(request.person):
            cuts.append("comments")
        return Checklist(tuple(criteria[:MAX_STATED_CRITERIA]), cuts=tuple(cuts))

    def _select_relevant(self, sentences: Sequence[StatedSentence], query: str) -> list[StatedSentence]:
        """Leave out the sentences that are about another topic than the query's."""
        topical_texts = [sentence.text for sentence in sentences if not is_about_form(sentence.text)]
        if not topical_texts:
            return list(sentences)
        vectors = self.embedder(topical_texts)
        query_cosines = vectors @ self.embedder([truncate_middle(query, QUERY_LENGTH)])[0]
        general_cosines = (vectors @ self.embedder(GENERAL_DESCRIPTIONS).T).max(1)
        threshold = max(MIN_QUERY_COSINE, MIN_SHARE_OF_BEST_COSINE * query_cosines.max())
        is_relevant = (query_cosines >= threshold) | (general_cosines >= MIN_GENERAL_COSINE)
        relevance = dict(zip(topical_texts, is_relevant, strict=True))
        return [sentence for sentence in sentences if relevance.get(sentence.text, True)]


def _has_votes(user: UserContext) -> bool:
    return bool(user.votes.items or user.votes.ratings)


def _remove_profile(user: UserContext) -> UserContext:
    statements = tuple(statement for statement in user.votes.statements if statement.source != "profile")
    return replace(user, votes=replace(user.votes, statements=statements), profile="")


def _uses_vote_profile(user: UserContext) -> bool:
    return _has_votes(user) or not list_stated_sentences(user)


def _select_remarks(user: UserContext) -> tuple[list[str], set[str]]:
    """Return the remarks that no newer one overrides, and the style features that the user has named."""
    remarks = []
    stated_features: set[str] = set()
    for sentence in list_stated_sentences(user)[:MAX_SENTENCES]:  # newest first
        criteria = _build_criteria(sentence, split_clauses=True)
        features = {get_feature_name(criterion.measure) for criterion in criteria}  # "" for a judged one
        if sentence.source != "profile" and not features <= stated_features:
            remarks.append(sentence.text)
        stated_features |= features - {""}
    return remarks, stated_features


def _build_criteria(sentence: StatedSentence, split_clauses: bool) -> Sequence[Criterion]:
    return build_statement_criteria(
        sentence.text,
        sentence.evidence,
        split_clauses=split_clauses,
        is_reaction=sentence.source != "profile",
    )


def _join_profile(user: UserContext, vote_profile: str) -> str:
    remarks, stated_features = _select_remarks(user)
    quoted_remarks = " ".join(f'"{text}"' for text in remarks[:MAX_PROFILE_REMARKS])
    lines = [
        user.profile,
        f"Has said: {quoted_remarks}" if remarks else "",
        remove_styles(vote_profile, stated_features) if _uses_vote_profile(user) else "",
    ]
    return "\n".join(filter(None, lines))


def _merge_checklists(user: UserContext, stated: Checklist, voted: Checklist | None) -> Checklist | None:
    if voted is None:
        return None
    stated_features = {get_feature_name(item.measure) for item in stated.criteria if item.measure}
    vote_criteria = [item for item in voted.criteria if item.measure not in stated_features]
    return Checklist(
        (*stated.criteria, *vote_criteria), _join_profile(user, voted.profile), (*stated.cuts, *voted.cuts)
    )
