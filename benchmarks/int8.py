"""Compares the NLI judge in int8 with float32: CPU time, scores and accuracy.

A vote's criterion is its user's stated profile, or else a random criterion of the catalog.
"""

import argparse
import random
import time
from itertools import batched

import numpy as np

from alignment.run.runtime import configure_process
from benchmarks.scoring import compute_scores
from reward.checklist.judges import EntailmentJudge, JudgeInput
from reward.checklist.writers.catalog import DEFAULT_CATALOG, CatalogEntry
from reward.data import load_feedback
from reward.data.documents import read_document
from reward.data.records import Preference, Statement

DEFAULT_JUDGE = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
INPUTS_PER_CALL = 32


def sample_judge_inputs(data: str, vote_count: int, seed: int) -> list[JudgeInput]:
    """Return the chosen and the rejected response of `vote_count` random votes of `data`, alternately."""
    rng = random.Random(seed)
    entries = read_document(DEFAULT_CATALOG, list[CatalogEntry])
    feedback = load_feedback(data)
    profiles = {record.user_id: record.text for record in feedback if isinstance(record, Statement)}
    votes = [record for record in feedback if isinstance(record, Preference)]
    judge_inputs: list[JudgeInput] = []
    for vote in rng.sample(votes, vote_count):
        criteria = (profiles.get(vote.user_id) or rng.choice(entries).criterion,)
        judge_inputs.extend(JudgeInput("", "", text, criteria) for text in (vote.chosen, vote.rejected))
    return judge_inputs


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the votes: a file or a dataset name")
    parser.add_argument("--judge", default=DEFAULT_JUDGE)
    parser.add_argument("--votes", type=int, default=200, help="number of votes to sample")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    configure_process()

    judges = {"float32": EntailmentJudge(args.judge, "float32"), "int8": EntailmentJudge(args.judge, "int8")}
    if not judges["int8"].uses_int8:
        parser.error(f"--judge {args.judge} cannot use int8 on this machine.")
    for judge in judges.values():
        compute_scores(judge, [JudgeInput("", "", "Warm-up.", ("The response is short.",))])

    scores: dict[str, list[float]] = {name: [] for name in judges}
    cpu_seconds = dict.fromkeys(judges, 0.0)
    for judge_inputs in batched(sample_judge_inputs(args.data, args.votes, args.seed), INPUTS_PER_CALL):
        for name, judge in judges.items():
            start_time = time.process_time()
            scores[name] += compute_scores(judge, list(judge_inputs))
            cpu_seconds[name] += time.process_time() - start_time

    is_correct = {name: np.greater(values[::2], values[1::2]) for name, values in scores.items()}
    for name in judges:
        print(f"{name:8} {cpu_seconds[name]:6.1f} CPU seconds, accuracy {is_correct[name].mean():.1%}")
    errors = np.abs(np.subtract(scores["int8"], scores["float32"]))
    percentile_99 = np.quantile(errors, 0.99)
    print(f"error: mean {errors.mean():.4f}, 99th percentile {percentile_99:.3f}, max {errors.max():.3f}")
    print(f"same order in {np.mean(is_correct['int8'] == is_correct['float32']):.1%} of the votes")


if __name__ == "__main__":
    main()
