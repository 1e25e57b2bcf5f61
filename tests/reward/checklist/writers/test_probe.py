import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from reward.chat import parse_chat
from reward.checklist.checklist import Criterion
from reward.checklist.probe import FEATURE_COUNT, STYLE_SLICE, apply_probe, compute_features, encode_probe
from reward.checklist.writers.probe_fitting import (
    center_ratings,
    collect_observations,
    compute_recency_weights,
    fit_probe,
)
from reward.data import Rating
from reward.data.window import PreferenceWindow
from reward.models.embedding import Embedder


def create_rating(user_id, score, timestamp=None):
    return Rating(user_id, [{"role": "user", "content": "?"}], "response", score, timestamp)


def test_the_fit_matches_logistic_regression():
    generator = np.random.default_rng(0)
    margins = generator.normal(0.3, 1, (20, 5))
    weights = generator.uniform(0.5, 2, 20)
    reference = LogisticRegression(alpha=2 * 3.0, fit_intercept=False, tol=1e-10)
    reference.fit(np.vstack([margins, -margins]), np.repeat([1, 0], 20), np.tile(weights, 2))

    assert fit_probe(margins, weights, np.zeros(5), 3.0) == pytest.approx(reference.coef_[0], abs=1e-4)


def test_without_observations_the_fit_is_the_prior():
    assert fit_probe(np.empty((0, 2)), np.empty(0), np.array([1.0, -2.0]), 1.0).tolist() == [1, -2]


def test_an_encoded_probe_gives_the_sigmoid_of_its_logit():
    weights = np.zeros(FEATURE_COUNT)
    weights[3] = 2.0

    assert apply_probe(encode_probe(weights, -1.0), np.ones(FEATURE_COUNT)) == pytest.approx(
        1 / (1 + np.exp(-1))
    )


@pytest.mark.parametrize("fields", [{"probe": "AAAA"}, {"probe": "not base64"}, {"measure": "beauty"}])
def test_an_invalid_probe_or_measure_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Criterion(criterion="The response is good.", **fields)


def test_ratings_are_centered_within_each_user():
    scores = [("stars", 1), ("stars", 3), ("stars", 5), ("thumb", 0), ("constant", 4)]

    assert center_ratings([create_rating(*row) for row in scores]).tolist() == [-1, 0, 1, -1, 0]


def test_weights_halve_with_each_third_of_a_timed_history():
    weights = compute_recency_weights([create_rating("u", 1, timestamp) for timestamp in (30, 10, 20)])

    assert weights == pytest.approx(np.array([4, 1, 2]) * 3 / 7)


def test_untimed_records_have_equal_weights():
    assert compute_recency_weights([create_rating("u", 1)] * 3) == pytest.approx([1, 1, 1])


def test_the_population_learns_content_only_from_ratings_of_one_prompt():
    ratings = (
        Rating("ann", parse_chat("Dinner?"), "Eat lentils.", 1),
        Rating("ann", parse_chat("Dinner?"), "Eat steak.", 0),
        Rating("ann", parse_chat("Sport?"), "Try tennis.", 1),
    )
    embedder = Embedder()
    lentils_F, steak_F = compute_features(["Eat lentils.", "Eat steak."], embedder)

    observations = collect_observations(
        PreferenceWindow.from_latest(ratings, 8), embedder, is_population=True
    )

    assert observations.margins_VF[0] == pytest.approx((lentils_F - steak_F) / 2, abs=1e-6)
    assert observations.margins_VF[1] == pytest.approx((lentils_F - steak_F) / 2, abs=1e-6)
    assert not observations.margins_VF[2, STYLE_SLICE.stop :].any()
