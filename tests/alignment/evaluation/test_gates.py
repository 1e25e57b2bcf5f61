import numpy as np
import pytest

from alignment.evaluation.gates import GateThresholds, check_held_out_size, find_failed_gates
from alignment.evaluation.metrics import summarize_policies
from reward.data import Query
from reward.errors import InputError


@pytest.fixture
def check_gates(build_eval_row):
    """A function of the new policy's (own, swapped, no profile) rewards by prompt. The baseline has 0.5."""

    def check(rewards_by_prompt, **thresholds):
        rows = []
        for index, rewards in enumerate(rewards_by_prompt):
            rows.append(build_eval_row("a", str(index), {"base": [0.5] * len(rewards), "new": rewards}))
        return find_failed_gates(summarize_policies(rows), GateThresholds(**thresholds))

    return check


def test_gates_pass_when_the_intervals_clear_the_thresholds(check_gates):
    rewards = [(0.9, 0.6, 0.5)] * 19 + [(0.4, 0.4, 0.5)]

    assert check_gates(rewards, min_win_rate=0.55, min_gain_over_swapped=0.1, max_regression=0.2) == []


@pytest.mark.parametrize("prompt_count", [1, 2, 5])
def test_no_gate_passes_on_too_few_prompts(check_gates, prompt_count):
    rewards = [(0.9, 0.1, 0.9)] * prompt_count

    failures = check_gates(rewards, min_win_rate=0.55, min_gain_over_swapped=0, max_regression=0.5)

    assert len(failures) == 4
    for failure in failures:
        assert failure.endswith(f"needs at least 6 distinct prompts, got {prompt_count}.")


def test_many_users_on_one_prompt_count_as_one_prompt(build_eval_row):
    rows = [build_eval_row(str(user), "Tea?", {"base": [0.1], "new": [0.9]}) for user in range(20)]

    [failure] = find_failed_gates(summarize_policies(rows), GateThresholds(min_win_rate=0.55))

    assert failure.endswith("got 1.")


def test_win_rate_above_the_threshold_fails_if_its_interval_is_not(check_gates):
    assert check_gates([(0.9,)] * 7 + [(0.1,)] * 3, min_win_rate=0.55) == [
        "new: its win rate by r is 0.700 on 10 prompts, and the lower bound of its 95% interval is 0.400, "
        "under 0.55."
    ]


def test_unanimous_wins_are_bounded_by_the_exact_binomial_interval(check_gates):
    # The Clopper-Pearson interval of 10 successes in 10 trials starts at 0.692.
    assert check_gates([(0.9,)] * 10, min_win_rate=0.69) == []
    assert "0.692, under 0.7" in check_gates([(0.9,)] * 10, min_win_rate=0.7)[0]


def test_policy_that_ignores_the_profile_fails_the_swapped_profile_gate(check_gates):
    [failure] = check_gates([(0.9, 0.9)] * 20, min_win_rate=0.55, min_gain_over_swapped=0)

    assert failure.startswith("new: its gain by r over a swapped profile is 0.000")


def test_small_mean_regression_fails_if_its_interval_allows_a_large_one(check_gates):
    rewards = [(0.9, 0.9, reward) for reward in np.linspace(0.09, 0.89, 8)]

    [failure] = check_gates(rewards, max_regression=0.05)

    assert failure.startswith("new: its gain by r with no profile is -0.010")


def test_unmeasured_metric_fails_its_gate(check_gates):
    assert check_gates([(0.9,)] * 8, max_regression=0.5) == [
        "new: its gain by r with no profile could not be measured."
    ]


def test_evaluation_without_completions_fails_only_if_a_gate_is_set(check_gates):
    assert check_gates([()], min_win_rate=0) == ["new: it answered nothing."]
    assert check_gates([], min_win_rate=0) == ["No held-out prompt could be evaluated."]
    assert check_gates([()]) == []


def test_a_policy_that_skips_rows_fails_however_well_it_does_on_the_rest(build_eval_row):
    rows = [build_eval_row("a", str(index), {"base": [0.1], "new": [0.9]}) for index in range(20)]
    for row in rows[10:]:
        row["answers"]["new"] = {}

    [failure] = find_failed_gates(summarize_policies(rows), GateThresholds(min_win_rate=0.55))

    assert failure == "new: it answered only 10 of the baseline's 20 rows, under 90%."


@pytest.mark.parametrize(
    ("gate", "required_count"),
    [
        ({"max_regression": 0.1}, 6),
        ({"min_win_rate": 0}, 6),
        ({"min_win_rate": 0.55}, 7),
        ({"min_win_rate": 0.9}, 36),
    ],
)
def test_a_gate_is_refused_with_fewer_prompts_than_can_pass_it(gate, required_count):
    queries = [Query("u1", [{"role": "user", "content": f"Q{index}"}]) for index in range(required_count)]

    check_held_out_size(GateThresholds(**gate), queries)
    with pytest.raises(InputError, match=f"at least {required_count} .* got {required_count - 1}"):
        check_held_out_size(GateThresholds(**gate), queries[1:] * 2)
