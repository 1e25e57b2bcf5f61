"""Measures host work in checklist scoring, and the tokens that it leaves to the model. No model runs."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks.inputs import TextSampler, create_parser, initialize_benchmark
from benchmarks.scoring import DEFAULT_SHAPE, sample_judge_inputs
from reward.chat import Chat
from reward.checklist.judges import JudgeInput, LabelJudge
from reward.models.prefix_sharing.tree import PrefixTree
from reward.models.protocol import LabelReadings
from reward.models.transformers_model import TransformersModel

# Users, profile tokens and response tokens.
RANKING_WORKLOADS = ((1, 100, 500), (2, 100, 500), (4, 100, 500), (2, 250, 250))
GROUP_SIZE = 8


class PreparingModel(TransformersModel):
    """Builds the prefix tree of each batch, and counts its nodes instead of running it."""

    token_count = 0

    def label_logprobs(self, chats: Sequence[Chat], labels: Sequence[str]) -> LabelReadings:
        """Return equal probabilities."""
        self.token_count += len(PrefixTree.from_sequences(self._encode_label_prompts(chats, 0)))
        return LabelReadings(np.full((len(chats), len(labels)), -np.log(len(labels))), {})


def sample_ranking_inputs(
    texts: TextSampler, user_count: int, profile_tokens: int, response_tokens: int
) -> list[JudgeInput]:
    """Sample a group of responses that each of `user_count` users ranks, with their own criteria."""
    group = sample_judge_inputs(f"{GROUP_SIZE}x{GROUP_SIZE}x{response_tokens}", texts)
    judge_inputs: list[JudgeInput] = []
    for _ in range(user_count):
        profile = texts.sample_text(profile_tokens)
        criteria = tuple(texts.sample_criteria(GROUP_SIZE))
        judge_inputs.extend(replace(judge_input, profile=profile, criteria=criteria) for judge_input in group)
    return judge_inputs


def main() -> None:
    """Run the benchmark."""
    args, texts = initialize_benchmark(create_parser(__doc__))
    model = PreparingModel(args.model)
    judge = LabelJudge(model)
    durations = []
    for _ in range(args.repeats):
        judge_inputs = sample_judge_inputs(DEFAULT_SHAPE, texts)
        start_time = time.process_time()
        judge.judge(judge_inputs)
        durations.append(time.process_time() - start_time)
    print(f"{DEFAULT_SHAPE}: {median(durations) * 1000:.1f} ms of CPU time before the first forward pass")

    judges = {"profile first": judge, "profile last": LabelJudge(model, profile_last=True)}
    judges["profile last"].judge(judge_inputs)  # The first call also runs the probe inputs.
    for workload in RANKING_WORKLOADS:
        judge_inputs = sample_ranking_inputs(texts, *workload)
        for name, judge in judges.items():
            model.token_count = 0
            judge.judge(judge_inputs)
            print(
                f"users, profile tokens, response tokens = {workload}, {name}: {model.token_count:,} tokens"
            )


if __name__ == "__main__":
    main()
