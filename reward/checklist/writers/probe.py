"""The probe writer, which learns from votes with no language model. It is ours, not the paper's.

It fits a linear probe to the population's votes, and then to each user's with the population's as the prior.
The style features that explain most become measured criteria, and the rest of the probe one more criterion.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TypedDict

import numpy as np
from cachetools import LRUCache

from reward.chat import get_prompt_key
from reward.checklist.checklist import Checklist, Criterion, CriterionDict, Profile, parse_criteria
from reward.checklist.probe import (
    FEATURE_COUNT,
    STYLE_SCALE,
    STYLE_SLICE,
    encode_probe,
)
from reward.checklist.style import STYLE_FEATURES, split_words
from reward.checklist.writers.probe_fitting import (
    Observations,
    collect_observations,
    find_consistent_styles,
    fit_observations,
)
from reward.checklist.writers.protocol import ChecklistRequest, UserContext
from reward.data import Preference, Rating
from reward.data.history import PreferenceWindow
from reward.explanation import Label
from reward.hashing import compute_hash
from reward.models.embedding import Embedder
from reward.models.truncation import truncate_middle
from reward.storage.cache import ResultCache

ALGORITHM_VERSION = 4  # part of the cache key
USER_PENALTY = 0.25
POPULATION_PENALTY = 4.0
MIN_STYLE_EFFECT = 0.4  # in logits, from a feature's absence to its maximum
MIN_UNIT_EFFECT = 2.0  # the effect, in logits, that an Essential criterion stands for, at least
LABEL_THRESHOLDS: tuple[tuple[float, Label], ...] = ((0.8, "Essential"), (0.5, "Important"), (0, "Optional"))
MIN_WORD_Z_SCORE = 2.5
MAX_LISTED_WORDS = 6
MAX_QUOTED_PROMPTS = 2  # with votes on more prompts than this, one quotation would say little
QUOTE_LENGTH = 160
CACHE_SHARD_SIZE = 16
MAX_CACHED_POPULATIONS = 128
STYLE_SENTENCE_PATTERN = re.compile(r"(?P<verb>Likes|Dislikes): (?P<traits>[^.]+)\.(?P<space> ?)")


class StoredChecklist(TypedDict):
    """A cache entry."""

    criteria: list[CriterionDict]
    profile: str


def find_distinctive_words(votes: Sequence[Preference]) -> list[str]:
    """Return the words that occur in chosen responses and not in rejected ones, on many distinct prompts."""
    margins_by_prompt: dict[str, Counter[str]] = {}
    for vote in votes:
        margins = margins_by_prompt.setdefault(get_prompt_key(vote.prompt), Counter())
        margins.update(set(split_words(vote.chosen)))
        margins.subtract(set(split_words(vote.rejected)))
    wins: Counter[str] = Counter()
    losses: Counter[str] = Counter()
    for margins in margins_by_prompt.values():
        wins.update((+margins).keys())
        losses.update((-margins).keys())
    z_scores = {}
    for word in filter(str.isalpha, wins):
        z_scores[word] = (wins[word] - losses[word]) / math.sqrt(wins[word] + losses[word])
    ranked = sorted(z_scores, key=lambda word: (-z_scores[word], word))
    return [word for word in ranked[:MAX_LISTED_WORDS] if z_scores[word] >= MIN_WORD_Z_SCORE]


def describe_content(votes: Sequence[Preference]) -> str:
    """Say in one sentence what sets the chosen responses apart, beyond style. It may be empty."""
    if words := find_distinctive_words(votes):
        return f"Chooses responses with words such as: {', '.join(words)}."
    if 0 < len({get_prompt_key(vote.prompt) for vote in votes}) <= MAX_QUOTED_PROMPTS:
        return _quote_record(votes[-1])
    return ""


def describe_style(criteria: Sequence[Criterion]) -> str:
    """Say which style features the measured criteria ask for, and which they avoid. It may be empty."""
    sentences = []
    for verb, avoid in (("Likes", False), ("Dislikes", True)):
        names = [item.measure for item in criteria if item.measure and item.avoid == avoid]
        if names:
            sentences.append(f"{verb}: {', '.join(STYLE_FEATURES[name].trait for name in names)}.")
    return " ".join(sentences)


def remove_styles(profile: str, feature_names: Collection[str]) -> str:
    """Remove the named style features from the sentences of `profile` that `describe_style` wrote."""
    removed_traits = {STYLE_FEATURES[name].trait for name in feature_names}

    def filter_sentence(match: re.Match[str]) -> str:
        traits = [trait for trait in match["traits"].split(", ") if trait not in removed_traits]
        return f"{match['verb']}: {', '.join(traits)}.{match['space']}" if traits else ""

    return STYLE_SENTENCE_PATTERN.sub(filter_sentence, profile).strip()


def _quote_record(record: Preference | Rating) -> str:
    if isinstance(record, Rating):
        return f"Gave the rating {record.score:g} to {_quote_text(record.response)}"
    return f"Chose {_quote_text(record.chosen)} over {_quote_text(record.rejected)}"


def _quote_text(text: str) -> str:
    return f'"{truncate_middle(" ".join(text.split()), QUOTE_LENGTH)}"'


class ProbeWriter:
    """Writes checklists from votes, with a sentence embedder and no language model.

    Args:
        max_criteria: The maximum number of criteria in a checklist.
        embedder: The embedder that the probes are scored with.
    """

    def __init__(self, max_criteria: int, embedder: Embedder) -> None:
        self.max_criteria = max_criteria
        self.embedder = embedder
        self.fingerprint = compute_hash("probe", ALGORITHM_VERSION, max_criteria, embedder.fingerprint)
        self._population_fits: LRUCache[str, tuple[Observations, np.ndarray]] = LRUCache(
            MAX_CACHED_POPULATIONS
        )

    def profiles(self, user_contexts: Sequence[UserContext], cache: ResultCache) -> list[Profile | None]:
        """Describe each user's votes in words."""
        return [Profile(stored["profile"]) for stored in self._get_or_fit(user_contexts, cache)]

    def write(self, requests: Sequence[ChecklistRequest], cache: ResultCache) -> list[Checklist | None]:
        """Write each request's checklist. It has no criteria if the votes show no preference."""
        entries = self._get_or_fit([request.person for request in requests], cache)
        return [Checklist(parse_criteria(entry["criteria"]), entry["profile"]) for entry in entries]

    def release(self) -> None:
        """Free the embedder's weights until they are next needed."""
        self.embedder.release()

    def _get_or_fit(self, user_contexts: Sequence[UserContext], cache: ResultCache) -> list[StoredChecklist]:
        return cache.get_or_compute(
            "probes",
            user_contexts,
            lambda user: (self.fingerprint, user.votes.key, user.population.key),
            lambda users: [self._fit_checklist(user) for user in users],
            CACHE_SHARD_SIZE,
        )

    def _fit_population(self, population: PreferenceWindow) -> tuple[Observations, np.ndarray]:
        if population.key not in self._population_fits:
            observations = collect_observations(population, self.embedder, is_population=True)
            weights_F = fit_observations(observations, np.zeros(FEATURE_COUNT), POPULATION_PENALTY)
            self._population_fits[population.key] = observations, weights_F
        return self._population_fits[population.key]

    def _fit_checklist(self, user: UserContext) -> StoredChecklist:
        observations, weights_F = self._fit_population(user.population)
        votes = user.votes.items
        is_personal = False
        if votes or user.votes.ratings:
            neutral_F = observations.mean_F if observations.records else None
            user_observations = collect_observations(user.votes, self.embedder, neutral_F)
            is_personal = bool(user_observations.records)
        if is_personal:
            observations = user_observations
            weights_F = fit_observations(observations, weights_F, USER_PENALTY)

        effects = self._select_style_effects(observations, weights_F)
        unit_effect = max([MIN_UNIT_EFFECT, *map(abs, effects.values())])
        voter = "This user" if is_personal else "Users"
        criteria = [
            _build_style_criterion(name, effect / unit_effect, observations, voter)
            for name, effect in effects.items()
        ]

        residual_F = weights_F.copy()
        residual_F[STYLE_SLICE][[name in effects for name in STYLE_FEATURES]] = 0
        if np.abs(observations.margins_VF @ residual_F).max(initial=0) > 1e-6:
            # A sigmoid's slope is 1/4, so this scale makes the probe count as much as it does in the fit.
            criteria.append(_build_probe_criterion(4 * residual_F / unit_effect, observations, is_personal))

        # The population's description is shown to other users, so it quotes nobody.
        profile = " ".join(filter(None, [describe_style(criteria), describe_content(votes)]))
        return {"criteria": [criterion.to_dict() for criterion in criteria], "profile": profile}

    def _select_style_effects(self, observations: Observations, weights_F: np.ndarray) -> dict[str, float]:
        """Return the style features that the votes clearly favor or oppose, with their effects in logits."""
        effects_K = STYLE_SCALE * weights_F[STYLE_SLICE]
        is_clear_K = find_consistent_styles(observations) * effects_K >= MIN_STYLE_EFFECT
        names = list(STYLE_FEATURES)
        effects = {}
        for index in np.argsort(-abs(effects_K), kind="stable"):
            if is_clear_K[index]:
                effects[names[index]] = float(effects_K[index])
        return dict(list(effects.items())[: self.max_criteria - 1])


def _build_style_criterion(name: str, effect: float, observations: Observations, voter: str) -> Criterion:
    feature = STYLE_FEATURES[name]
    margins_V = observations.margins_VF[:, list(STYLE_FEATURES).index(name)] * np.sign(effect)
    verb = "preferred" if effect > 0 else "avoided"
    return Criterion(
        criterion=feature.criterion,
        label=next(label for threshold, label in LABEL_THRESHOLDS if abs(effect) >= threshold),
        evidence=f"{voter} {verb} {feature.trait} in {(margins_V > 0).sum()} of the "
        f"{np.count_nonzero(margins_V)} votes and ratings that show it.",
        avoid=effect < 0,
        measure=name,
    )


def _build_probe_criterion(weights_F: np.ndarray, observations: Observations, is_personal: bool) -> Criterion:
    evidence = f"Fitted to {len(observations.margins_VF)} votes and ratings."
    if is_personal:
        clearest = observations.records[int(np.argmax(observations.margins_VF @ weights_F))]
        evidence += f" The clearest: {_quote_record(clearest)}"
    voter = "this user" if is_personal else "users"
    return Criterion(
        criterion=f"In content and tone, the response is like those that {voter} preferred.",
        label="Essential",
        evidence=evidence,
        probe=encode_probe(weights_F, -weights_F @ observations.mean_F),
    )
