"""Times checklist scoring against passes without prefix sharing, its matrix products, and other tools."""

import argparse
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch

from benchmarks.inputs import TextSampler, create_parser, initialize_benchmark, load_benchmark_model
from benchmarks.matmul import count_attention_flops, count_linear_flops, measure_peak_flops, run_linear_layers
from benchmarks.peers import create_engine, start_peers
from benchmarks.timing import get_peak_memory_gigabytes, print_timings, time_implementations
from reward.checklist.judges import Judge, JudgeInput, LabelJudge, OneCallJudge
from reward.checklist.prompts import JUDGE_ONE_CRITERION
from reward.models.memory import ModelMemoryManager
from reward.models.prefix_sharing.tree import PrefixTree
from reward.models.template import ChatTemplate
from reward.models.transformers_model import TransformersModel

DEFAULT_SHAPE = "8x8x250"
WARMUP_SHAPE = "2x3x50"
COMPILATION_WARMUP_COUNT = 2  # the second token count compiles kernels for any count
PROFILE_TOKENS = 250
REFERENCE_RESPONSE_COUNT = 2  # the responses that are also scored in float32

PREFIX_SHARING = "ours"
NO_PREFIX_SHARING = "plain passes"
MATMUL_ONLY = "our matrix products alone"
VLLM_LABEL_JUDGE = "vLLM, one token a criterion"
VLLM_ONE_CALL_JUDGE = "vLLM, one call of scores"


@dataclass(frozen=True)
class Workload:
    """The responses of one timed call, and their judge prompts' token counts with and without sharing."""

    judge_inputs: list[JudgeInput]
    shared_token_count: int
    unshared_token_count: int
    attended_pair_count: int  # of a token and itself or an earlier one, with sharing


# Returns the scores (a judge), a summary of failures (a peer library), or nothing (the matrix products).
type Implementation = Callable[[list[JudgeInput]], list[float] | str | None]


def sample_judge_inputs(shape: str, texts: TextSampler) -> list[JudgeInput]:
    """Sample the responses of one call to a judge.

    Args:
        shape: RESPONSESxCRITERIAxTOKENS. If TOKENS is `mixed`, lengths are log-uniform from 50 to 600 tokens,
            and every two responses have a different user. Otherwise all responses have the same user.
            GROUPS*SHAPE joins that many such groups.
        texts: The source of the texts.

    Returns:
        One judge input per response.
    """
    if "*" in shape:
        group_count, group_shape = shape.split("*")
        groups = [sample_judge_inputs(group_shape, texts) for _ in range(int(group_count))]
        return list(chain.from_iterable(groups))
    response_count, criterion_count, length = shape.split("x", 2)
    is_mixed = length == "mixed"
    judge_inputs = []
    for index in range(int(response_count)):
        if index == 0 or (is_mixed and index % 2 == 0):
            profile = texts.sample_text(PROFILE_TOKENS)
            query = texts.sample_query()
            criteria = tuple(texts.sample_criteria(int(criterion_count)))
        token_count = int(50 * 12 ** texts.rng.random()) if is_mixed else int(length)
        judge_inputs.append(JudgeInput(profile, query, texts.sample_text(token_count), criteria))
    return judge_inputs


def build_workload(model: TransformersModel, judge_inputs: list[JudgeInput]) -> Workload:
    """Count the tokens of the label judge's prompts for `judge_inputs`, with `model`'s tokenizer."""
    chats = []
    for judge_input in judge_inputs:
        fields = {
            "profile": judge_input.profile,
            "query": judge_input.query,
            "response": judge_input.response,
        }
        for criterion in judge_input.criteria:
            chats.append(JUDGE_ONE_CRITERION(**fields, criterion=criterion))
    # `model.template` would cache the tokens for the timed call.
    prompts = ChatTemplate(model.template.tokenizer, model.name).encode_prompts(chats)
    tree = PrefixTree.from_sequences(prompts)
    return Workload(judge_inputs, len(tree), sum(map(len, prompts)), int((tree.positions + 1).sum()))


def compute_scores(judge: Judge, judge_inputs: list[JudgeInput]) -> list[float]:
    """Return `judge`'s score for each criterion of each of `judge_inputs`, with NaN for a failure."""
    scores: list[float] = []
    for judge_input, verdict in zip(judge_inputs, judge.judge(judge_inputs), strict=True):
        scores.extend(verdict.scores or [np.nan] * len(judge_input.criteria))
    return scores


def compute_scores_uncached(judge: Judge, judge_inputs: list[JudgeInput]) -> list[float]:
    """Like `compute_scores`, but alter each profile to miss the prefixes that vLLM has just cached."""
    altered_inputs = [replace(judge_input, profile=f"#{judge_input.profile}") for judge_input in judge_inputs]
    return compute_scores(judge, altered_inputs)


def benchmark_workloads(
    implementations: Mapping[str, Implementation],
    workloads: list[Workload],
    model: TransformersModel,
    reference_judge: Judge,
) -> None:
    """Time the implementations and the matrix products alone, and print the results.

    Args:
        implementations: By name, with `PREFIX_SHARING` first.
        workloads: One workload per repetition.
        model: The model of the `PREFIX_SHARING` implementation.
        reference_judge: A float32 judge, against which the error of the scores is measured.
    """
    token_count_by_id = {id(workload.judge_inputs): workload.shared_token_count for workload in workloads}

    def run_matmuls(judge_inputs: list[JudgeInput]) -> None:
        run_linear_layers(model, token_count_by_id[id(judge_inputs)])

    timings = time_implementations(
        {**implementations, MATMUL_ONLY: run_matmuls}, [workload.judge_inputs for workload in workloads]
    )
    reference_scores = timings[PREFIX_SHARING].outputs[0]
    if model.checkpoint.dtype != torch.float32:
        reference_scores = compute_scores(
            reference_judge, workloads[0].judge_inputs[:REFERENCE_RESPONSE_COUNT]
        )
    assert isinstance(reference_scores, list)

    notes: dict[str, list[str]] = {name: [] for name in timings}
    notes[PREFIX_SHARING] = _describe_efficiency(model, workloads, timings[PREFIX_SHARING].median_seconds)
    if NO_PREFIX_SHARING in timings:
        token_count = np.median([workload.unshared_token_count for workload in workloads])
        notes[NO_PREFIX_SHARING].append(f"{token_count:,.0f} tokens")
    for name, timing in timings.items():
        output = timing.outputs[0]
        if isinstance(output, str):
            notes[name].append(output)
        elif output is not None and name != VLLM_ONE_CALL_JUDGE:
            max_error = np.abs(np.subtract(output[: len(reference_scores)], reference_scores)).max()
            notes[name].append(f"within {max_error:.3f} of float32")
    print_timings(timings, {name: ", ".join(parts) for name, parts in notes.items()})


def _describe_efficiency(model: TransformersModel, workloads: list[Workload], duration: float) -> list[str]:
    token_counts = [workload.shared_token_count for workload in workloads]
    flop_count = np.median([count_linear_flops(model, token_count) for token_count in token_counts])
    utilization = flop_count / duration / measure_peak_flops(model)
    pair_count = int(np.median([workload.attended_pair_count for workload in workloads]))
    return [
        f"{np.median(token_counts):,.0f} tokens",
        f"attention adds {count_attention_flops(model, pair_count) / flop_count:.0%} to the products",
        f"{utilization:.0%} of the matrix rate",
        f"peak {get_peak_memory_gigabytes():.1f} GB",
    ]


def build_implementations(
    args: argparse.Namespace, model: TransformersModel, memory: ModelMemoryManager
) -> dict[str, Implementation]:
    """Build the judges that `args` selects. `memory` stops the vLLM worker, if there is one, on exit."""
    implementations: dict[str, Implementation] = {
        PREFIX_SHARING: partial(compute_scores, LabelJudge(model, min_label_mass=0))
    }
    if not args.no_plain:
        unshared_model = TransformersModel(args.model, args.dtype, share_prefixes=False)
        unshared_judge = LabelJudge(unshared_model, min_label_mass=0)
        implementations[NO_PREFIX_SHARING] = partial(compute_scores, unshared_judge)
    if args.peers:
        vllm_model = create_engine(args.peers, args.model, args.dtype)
        memory.activate(vllm_model)
        implementations[VLLM_LABEL_JUDGE] = partial(compute_scores, LabelJudge(vllm_model, min_label_mass=0))
        implementations[VLLM_ONE_CALL_JUDGE] = partial(compute_scores_uncached, OneCallJudge(vllm_model))
    return implementations


def main() -> None:
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument(
        "--shapes", nargs="+", default=[DEFAULT_SHAPE], help="such as 32x8xmixed or 16*8x8x250"
    )
    parser.add_argument("--peers", help="the Python of an environment with vllm, autochecklist and rubric")
    parser.add_argument("--no_plain", action="store_true", help="skip the slow passes without prefix sharing")
    args, texts = initialize_benchmark(parser)
    model = load_benchmark_model(args)
    reference_judge = LabelJudge(TransformersModel(args.model, "float32"), min_label_mass=0)

    with ModelMemoryManager() as memory:
        implementations = build_implementations(args, model, memory)
        time_implementations(implementations, [sample_judge_inputs(WARMUP_SHAPE, texts)])
        for shape in args.shapes:
            with ExitStack() as stack:
                peers: Mapping[str, Implementation] = {}
                if args.peers and shape == DEFAULT_SHAPE:
                    peers = stack.enter_context(start_peers(args.peers, model.checkpoint))
                for _ in range(COMPILATION_WARMUP_COUNT if args.compile else 0):
                    implementations[PREFIX_SHARING](sample_judge_inputs(shape, texts))
                time_implementations(peers, [sample_judge_inputs(WARMUP_SHAPE, texts)])

                print(f"{shape} (responses x criteria x tokens)")
                workloads = [
                    build_workload(model, sample_judge_inputs(shape, texts)) for _ in range(args.repeats)
                ]
                benchmark_workloads({**implementations, **peers}, workloads, model, reference_judge)


if __name__ == "__main__":
    main()
