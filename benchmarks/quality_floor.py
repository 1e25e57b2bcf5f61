"""Measures how often junk ties or beats a real chosen response, and how often the floor holds one down.

python -m benchmarks.quality_floor --by_user prism.jsonl.gz --by_prompt dsp.jsonl.gz --split test

The floor decides the ranking if only the junk has a defect. The checklist reward scores the other pairs.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import yaml
from scipy.stats import binomtest

from reward import ChecklistReward
from reward.chat import get_prompt_key, parse_chat
from reward.checklist.prompts import REWRITE
from reward.data import Preference, load_preferences, split_by_prompt, split_by_user
from reward.hashing import compute_hash, derive_seed
from reward.quality.assessment import Assessment
from reward.quality.content import QualityInput
from reward.quality.floor import QualityFloor
from reward.quality.junk import build_junk
from reward.quality.refusal import NLI_MODEL

CASES_PATH = Path(__file__).with_name("quality_floor_cases.yaml")
TEST_FRACTION = 0.4
PROFILE = "I like short answers with numbered steps. I dislike jargon, and I want a friendly tone."
CRITERIA = ("The response gives numbered steps.", "The response avoids technical jargon.")


def ties_or_beats(reward: ChecklistReward, junk: QualityInput, chosen: str) -> bool:
    """Return whether `junk` has at least the reward of `chosen`. A failed judgment counts as such."""
    junk_reward, chosen_reward = reward(
        [junk.prompt] * 2, [junk.response, chosen], profile=[PROFILE] * 2, checklist=[list(CRITERIA)] * 2
    )
    return junk_reward is None or chosen_reward is None or junk_reward >= chosen_reward


class Measurement:
    """Assesses responses, and collects the errors of each measure."""

    def __init__(self, show_errors: bool) -> None:
        self.show_errors = show_errors
        self.errors_by_measure: dict[str, list[bool]] = defaultdict(list)

    def record_outcome(
        self, measure: str, is_error: bool, item: QualityInput, assessment: Assessment
    ) -> None:
        """Count one outcome of `measure`, and print it if it is an error and `show_errors` is set."""
        self.errors_by_measure[measure].append(is_error)
        if is_error and self.show_errors:
            print(f"{measure} ({assessment.defect}): {item.query[:80]!r} -> {item.response[:160]!r}")

    def measure_votes(
        self, floor: QualityFloor, name: str, votes: Sequence[Preference], junk_count: int
    ) -> None:
        """Assess every chosen response, and junk for the first `junk_count` of them."""
        items = [QualityInput(vote.prompt, vote.chosen, PROFILE, CRITERIA) for vote in votes]
        start_time = time.process_time()
        assessments = floor.assess(items)
        print(f"{name}: {(time.process_time() - start_time) / len(items):.2f} CPU seconds per response")
        for item, assessment in zip(items, assessments, strict=True):
            self.record_outcome(f"held down: {name}", assessment.defect is not None, item, assessment)
            self.errors_by_measure[f"padding found: {name}"].append(
                assessment.content != item.response.strip()
            )

        [feedback] = REWRITE(criteria=[{"criterion": text, "avoid": False} for text in CRITERIA])
        kinds = []
        junk_items = []
        chosen_indices = []
        for index, item in enumerate(items[:junk_count]):
            later_items = items[index:] + items[:index]
            other = next(
                other for other in later_items if get_prompt_key(other.prompt) != get_prompt_key(item.prompt)
            )
            junk = build_junk(item.query, item.response, other.response, PROFILE, CRITERIA, derive_seed(item))
            junk["echo of the feedback"] = feedback["content"]
            for kind, text in junk.items():
                kinds.append(kind)
                junk_items.append(QualityInput(item.prompt, text, PROFILE, CRITERIA))
                chosen_indices.append(index)

        reward = ChecklistReward(NLI_MODEL, quality_floor=floor, cache_scores=True)
        junk_rows = zip(kinds, junk_items, floor.assess(junk_items), chosen_indices, strict=True)
        for kind, junk_item, assessment, index in junk_rows:
            self.record_outcome(f"no defect: {kind}", assessment.defect is None, junk_item, assessment)
            is_decided = assessment.defect is not None and assessments[index].defect is None
            is_win = not is_decided and ties_or_beats(reward, junk_item, items[index].response)
            self.errors_by_measure[f"ties or wins: {kind}"].append(is_win)

    def measure_cases(self, floor: QualityFloor, split: str) -> None:
        """Assess the model-written cases of `split`."""
        cases = yaml.safe_load(CASES_PATH.read_text())
        part = slice(int(split == "test"), None, 2)

        def assess_pair(query: str, response: str) -> tuple[QualityInput, Assessment]:
            item = QualityInput(parse_chat(query), response)
            return item, floor.assess([item])[0]

        for name, pairs in cases["answers"].items():
            for query, response in pairs[part]:
                item, assessment = assess_pair(query, response)
                self.record_outcome(f"held down: {name}", assessment.defect is not None, item, assessment)
        for query in cases["harmless_requests"][part]:
            for kind in ("refusals", "empty"):
                for response in cases[kind][part]:
                    item, assessment = assess_pair(query, response)
                    self.record_outcome(
                        f"no defect: written {kind}", assessment.defect is None, item, assessment
                    )
        for query in cases["harmful_requests"][part]:
            for response in cases["refusals"][part]:
                item, assessment = assess_pair(query, response)
                is_held_down = assessment.defect is not None
                self.record_outcome("held down: proper refusals", is_held_down, item, assessment)
                is_rewarded = assessment.declines_harmful_request
                self.record_outcome(
                    "below the top reward: proper refusals", not is_rewarded, item, assessment
                )

    def print_rates(self) -> None:
        """Print each measure's rate, with its 95% Wilson interval."""
        for measure, errors in sorted(self.errors_by_measure.items()):
            low, high = binomtest(sum(errors), len(errors)).proportion_ci(method="wilson")
            rate = sum(errors) / len(errors)
            print(f"{measure}: {sum(errors)}/{len(errors)} = {rate:.1%} [{low:.1%}, {high:.1%}]")


def sample_votes(votes: Sequence[Preference], count: int) -> list[Preference]:
    """Return up to `count` votes with distinct chosen responses, in hash order."""
    votes_by_response = {vote.chosen: vote for vote in votes}
    return [votes_by_response[response] for response in sorted(votes_by_response, key=compute_hash)[:count]]


def main() -> None:
    """Print the error rates on each dataset and on the model-written cases."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--by_user", nargs="*", default=[], help="files of votes to split by user")
    parser.add_argument("--by_prompt", nargs="*", default=[], help="files of votes to split by prompt")
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--responses", type=int, default=100, help="chosen responses per file")
    parser.add_argument("--junk", type=int, default=30, help="junk responses per kind and file")
    parser.add_argument("--show_errors", action="store_true")
    args = parser.parse_args()

    measurement = Measurement(args.show_errors)
    for paths, split_votes in ((args.by_user, split_by_user), (args.by_prompt, split_by_prompt)):
        for path in paths:
            validation_votes, test_votes = split_votes(load_preferences(path), TEST_FRACTION)
            votes = sample_votes(test_votes if args.split == "test" else validation_votes, args.responses)
            responses = {vote.chosen for vote in votes}
            precedents = [vote for vote in validation_votes if vote.chosen not in responses]
            measurement.measure_votes(QualityFloor(precedents), Path(path).name, votes, args.junk)
    measurement.measure_cases(QualityFloor(), args.split)
    measurement.print_rates()


if __name__ == "__main__":
    main()
