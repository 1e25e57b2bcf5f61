"""Fits a linear probe to votes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import rankdata

from reward.chat import get_prompt_key
from reward.checklist.probe import STYLE_SLICE, compute_features
from reward.data import Preference, Rating
from reward.data.history import PreferenceWindow
from reward.models.embedding import Embedder

HALF_LIFE_COUNT = 3
MIN_STYLE_Z_SCORE = 2.0
CONSISTENT_STYLE_SCALE = 3.0


@dataclass(frozen=True)
class Observations:
    """Votes and ratings as a regression problem.

    Attributes:
        records: The votes and ratings that say something.
        margins_VF: For a vote, the features of the chosen response minus those of the rejected one. For a
            rating, the response's features minus a neutral response's, negated if the rating is low.
        weights_V: The weight of each record.
        mean_F: The features of an average response, to which a probe gives a score of 0.5.
    """

    records: Sequence[Preference | Rating]
    margins_VF: np.ndarray
    weights_V: np.ndarray
    mean_F: np.ndarray


def center_ratings(ratings: Sequence[Rating]) -> np.ndarray:
    """Return each rating relative to the middle of its user's range, from -1 to 1.

    If a user always gives the same rating, its polarity counts.
    """
    scores_by_user: dict[str | None, list[float]] = {}
    for rating in ratings:
        scores_by_user.setdefault(rating.user_id, []).append(rating.score)
    centered = []
    for rating in ratings:
        low = min(scores_by_user[rating.user_id])
        high = max(scores_by_user[rating.user_id])
        if low == high:
            centered.append(rating.polarity)
        else:
            centered.append(2 * (rating.score - low) / (high - low) - 1)
    return np.array(centered)


def compute_recency_weights(records: Sequence[Preference | Rating]) -> np.ndarray:
    """Return weights that halve with each third of the history. Their mean is 1."""
    times = [-np.inf if record.timestamp is None else record.timestamp for record in records]
    weights = 2 ** (HALF_LIFE_COUNT * rankdata(times) / max(1, len(records)))
    return weights * len(weights) / max(1.0, weights.sum())


def collect_observations(
    window: PreferenceWindow,
    embedder: Embedder,
    neutral_F: np.ndarray | None = None,
    *,
    is_population: bool = False,
) -> Observations:
    """Compute the features of a window's votes and ratings.

    Args:
        window: A user's feedback, or the population's.
        embedder: The embedder that probes read.
        neutral_F: The features of an average response, for ratings that are all on one side.
        is_population: Whether to ignore the content of a rated response unless its prompt has both high and
            low ratings. Across prompts, content differs mostly by topic, which would mislead every user.
    """
    votes = window.items
    chosen_VF = compute_features([vote.chosen for vote in votes], embedder)
    rejected_VF = compute_features([vote.rejected for vote in votes], embedder)
    # Votes that share a chosen response are not independent.
    repeats = Counter((vote.user_id, vote.chosen) for vote in votes)
    vote_weights = [repeats[vote.user_id, vote.chosen] ** -0.5 for vote in votes]

    centered_R = center_ratings(window.ratings)
    ratings = [rating for rating, value in zip(window.ratings, centered_R, strict=True) if value]
    centered_R = centered_R[centered_R != 0]
    rated_RF = compute_features([rating.response for rating in ratings], embedder)
    # The turns of one conversation are often drafts of one text.
    conversation_keys = [(rating.user_id, get_prompt_key(rating.prompt)) for rating in ratings]
    turn_counts = Counter(conversation_keys)
    rating_weights_R = abs(centered_R) / np.sqrt([turn_counts[key] for key in conversation_keys])

    responses_NF = np.vstack([chosen_VF, rejected_VF, rated_RF])
    mean_F = responses_NF.sum(0) / max(1, len(responses_NF))
    if neutral_F is None:
        neutral_F = mean_F
    elif not votes and _compute_midpoint(rated_RF, centered_R > 0) is None:
        mean_F = neutral_F  # Otherwise, the responses that the user liked would score as average.
    rating_margins_RF = _compute_rating_margins(ratings, rated_RF, centered_R > 0, neutral_F, is_population)

    records: list[Preference | Rating] = [*votes, *ratings]
    weights_V = np.concatenate([vote_weights, rating_weights_R]) * compute_recency_weights(records)
    return Observations(records, np.vstack([chosen_VF - rejected_VF, rating_margins_RF]), weights_V, mean_F)


def _compute_midpoint(features_RF: np.ndarray, is_high_R: np.ndarray) -> np.ndarray | None:
    """Return the point halfway between the means of the high and the low ratings, if there are both."""
    if is_high_R.all() or not is_high_R.any():
        return None
    return (features_RF[is_high_R].mean(0) + features_RF[~is_high_R].mean(0)) / 2


def _compute_rating_margins(
    ratings: Sequence[Rating],
    rated_RF: np.ndarray,
    is_high_R: np.ndarray,
    neutral_F: np.ndarray,
    is_population: bool,
) -> np.ndarray:
    """Compare each rated response with the midpoint for its prompt, or else with that for all prompts."""
    midpoint_F = _compute_midpoint(rated_RF, is_high_R)
    offsets_RF = rated_RF - (neutral_F if midpoint_F is None else midpoint_F)
    if is_population:
        offsets_RF[:, STYLE_SLICE.stop :] = 0

    indices_by_prompt: dict[str, list[int]] = {}
    for index, rating in enumerate(ratings):
        indices_by_prompt.setdefault(get_prompt_key(rating.prompt), []).append(index)
    for indices in indices_by_prompt.values():
        prompt_midpoint_F = _compute_midpoint(rated_RF[indices], is_high_R[indices])
        if prompt_midpoint_F is not None:
            offsets_RF[indices] = rated_RF[indices] - prompt_midpoint_F
    return np.where(is_high_R[:, None], offsets_RF, -offsets_RF)


def compute_sign_z_scores(margins_VK: np.ndarray, weights_V: np.ndarray) -> np.ndarray:
    """Return each column's z-score under the hypothesis that a margin is as likely negative as positive."""
    spread_K = np.sqrt(weights_V @ margins_VK**2)
    return weights_V @ margins_VK / np.maximum(spread_K, 1e-9)


def find_consistent_styles(observations: Observations) -> np.ndarray:
    """Return the sign of each style feature that the votes consistently favor or oppose, and 0 for others."""
    z_scores_K = compute_sign_z_scores(observations.margins_VF[:, STYLE_SLICE], observations.weights_V)
    return np.sign(z_scores_K) * (abs(z_scores_K) >= MIN_STYLE_Z_SCORE)


def fit_observations(observations: Observations, prior_F: np.ndarray, penalty: float) -> np.ndarray:
    """Fit a probe, with a wider prior on consistent style features.

    Under one penalty, a thousand incidental features together would explain what one real feature does.
    """
    scales_F = np.ones_like(prior_F)
    scales_F[STYLE_SLICE][find_consistent_styles(observations) != 0] = CONSISTENT_STYLE_SCALE
    margins_VF = observations.margins_VF * scales_F
    return scales_F * fit_probe(margins_VF, observations.weights_V, prior_F / scales_F, penalty)


def fit_probe(
    margins_VF: np.ndarray, weights_V: np.ndarray, prior_F: np.ndarray, penalty: float
) -> np.ndarray:
    """Fit a Bradley-Terry model: logistic regression on feature differences, under a Gaussian prior.

    Args:
        margins_VF: For each observation, the preferred features minus the others.
        weights_V: The weight of each observation.
        prior_F: The prior's mean, which is the result if there are no observations.
        penalty: The prior's precision.

    Returns:
        The maximum a posteriori weights.
    """
    if not len(margins_VF):
        return prior_F

    def compute_loss(offset_F: np.ndarray) -> tuple[float, np.ndarray]:
        logits_V = margins_VF @ (prior_F + offset_F)
        loss = weights_V @ np.logaddexp(0, -logits_V) + penalty / 2 * offset_F @ offset_F
        gradient_F = penalty * offset_F - (weights_V * expit(-logits_V)) @ margins_VF
        return loss, gradient_F

    return prior_F + minimize(compute_loss, np.zeros_like(prior_F), jac=True, method="L-BFGS-B", tol=1e-10).x
