"""Times sampling, judging and DPO training, against a script of vLLM and `DPOTrainer`.

Both start from the same profiles and checklists. Both timings include loading the policy for training. They
exclude loading the judge, and starting the vLLM engine, which both samples and judges.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer, ModelConfig, get_peft_config

from alignment.config.arguments import PairArguments
from alignment.inference.sampler import Sampler
from alignment.run.resources import RunResources
from alignment.scoring.scorer import Scorer, Task
from alignment.storage.output_directory import OutputDirectory
from alignment.training.dpo import PretokenizedDPOTrainer, tokenize_pairs
from alignment.training.preference_pairs import build_pairs
from alignment.training.runner import load_initial_policy, run_training
from benchmarks.inputs import TextSampler, create_parser, initialize_benchmark
from benchmarks.peers import create_engine
from benchmarks.timing import print_timings, time_implementations
from reward import ChecklistReward
from reward.chat import Chat, parse_chat
from reward.checklist.checklist import Checklist, parse_criteria
from reward.checklist.judges import Judge, JudgeInput, LabelJudge
from reward.data import Query
from reward.models.backends.vllm_model import VllmModel
from reward.models.protocol import GenerationRequest, LabelModel, SamplingParams
from reward.models.transformers_model import TransformersModel
from reward.storage.cache import ResultCache

PAIR_ARGS = PairArguments(num_samples=4, guided_share=0, min_margin=0, max_new_tokens=96)
USER_COUNT = 2
CRITERION_COUNT = 6
PROFILE_TOKENS = 250


class ResidentModel(TransformersModel):
    """A model that stays in memory between stages, as the baseline's judge does."""

    def release(self) -> None:
        """Keep the weights."""


def sample_tasks(texts: TextSampler, task_count: int) -> list[Task]:
    """Sample `task_count` prompts, which alternate between the checklists of `USER_COUNT` users."""
    checklists = []
    for _ in range(USER_COUNT):
        criteria = parse_criteria(texts.sample_criteria(CRITERION_COUNT))
        checklists.append(Checklist(criteria, texts.sample_text(PROFILE_TOKENS)))
    tasks = []
    for index in range(task_count):
        query = Query(None, parse_chat(texts.sample_query()))
        tasks.append(Task(query, checklists[index % USER_COUNT]))
    return tasks


def build_dpo_config(output_directory: str, policy: TransformersModel) -> DPOConfig:
    """Return the training options of both implementations, for the device and dtype of `policy`."""
    return DPOConfig(
        output_directory,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=policy.checkpoint.device.type == "cpu",
        bf16=policy.checkpoint.dtype == torch.bfloat16,
        activation_checkpointing=False,
    )


def run_pipeline(model_args: ModelConfig, judge: Judge, tasks: list[Task]) -> int:
    """Sample, judge and train with this project's stages, and return the number of training pairs."""
    with tempfile.TemporaryDirectory() as directory:
        output = OutputDirectory(directory, "dpo", {})
        resources = RunResources(output.cache)
        policy = load_initial_policy(model_args)
        reward = ChecklistReward(judge, quality_floor=False)  # The baseline has no equivalent.
        scorer = Scorer(reward, None, replace(resources, cache=ResultCache()))
        sampler = Sampler(policy, PAIR_ARGS, 0, resources)
        pairs = build_pairs([[task] for task in tasks], scorer, sampler, PAIR_ARGS)
        resources.memory.release_all()
        rows = tokenize_pairs(pairs, policy.template, None, resources.counters)
        run_training(
            PretokenizedDPOTrainer, rows, policy, build_dpo_config(directory, policy), model_args, output
        )
    return len(rows)


def run_baseline(model_args: ModelConfig, judge: LabelJudge, tasks: list[Task]) -> int:
    """Sample, judge, and train with `DPOTrainer`. Return the number of training pairs."""
    policy = load_initial_policy(model_args)
    model = policy.checkpoint.load(AutoModelForCausalLM)
    if isinstance(judge.model, VllmModel):
        completions = _sample_with_vllm(judge.model, tasks)
    else:
        completions = _generate_completions(model, policy.template.tokenizer, tasks)
    rows = _select_pairs(judge, tasks, completions)
    with tempfile.TemporaryDirectory() as directory:
        trainer = DPOTrainer(
            model,
            args=build_dpo_config(directory, policy),
            train_dataset=Dataset.from_list(rows),
            peft_config=get_peft_config(model_args),
        )
        trainer.train()
        trainer.save_model()
    return len(rows)


def _sample_with_vllm(engine: VllmModel, tasks: list[Task]) -> list[tuple[str, ...]]:
    """Return the completions of each task, from a single call."""
    requests = [GenerationRequest(task.chat, PAIR_ARGS.num_samples, seed) for seed, task in enumerate(tasks)]
    params = SamplingParams(PAIR_ARGS.max_new_tokens, PAIR_ARGS.temperature, PAIR_ARGS.top_k)
    return [tuple(item.text for item in generations) for generations in engine.generate(requests, params)]


def _generate_completions(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, tasks: list[Task]
) -> list[tuple[str, ...]]:
    """Return the completions of each task."""
    chats = [task.chat for task in tasks]
    prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(model.device)
    sequences = model.generate(
        **inputs,
        num_return_sequences=PAIR_ARGS.num_samples,
        do_sample=True,
        temperature=PAIR_ARGS.temperature,
        max_new_tokens=PAIR_ARGS.max_new_tokens,
    )
    prompt_length = inputs["input_ids"].shape[1]
    completions = tokenizer.batch_decode(sequences[:, prompt_length:], skip_special_tokens=True)
    return list(batched(completions, PAIR_ARGS.num_samples, strict=True))


def _select_pairs(
    judge: Judge, tasks: list[Task], completions: list[tuple[str, ...]]
) -> list[dict[str, Chat]]:
    """Pair each task's highest and lowest scoring completions, in TRL's conversational preference format."""
    judge_inputs = []
    for task, task_completions in zip(tasks, completions, strict=True):
        query = task.query.prompt[0]["content"]
        criteria = tuple(criterion.criterion for criterion in task.checklist.criteria)
        for completion in task_completions:
            judge_inputs.append(JudgeInput(task.profile, query, completion, criteria))
    mean_scores = [np.mean(verdict.scores) for verdict in judge.judge(judge_inputs)]
    rewards = np.reshape(mean_scores, (len(tasks), PAIR_ARGS.num_samples))

    rows: list[dict[str, Chat]] = []
    for task, task_completions, task_rewards in zip(tasks, completions, rewards, strict=True):
        rows.append(
            {
                "prompt": task.chat,
                "chosen": [{"role": "assistant", "content": task_completions[np.argmax(task_rewards)]}],
                "rejected": [{"role": "assistant", "content": task_completions[np.argmin(task_rewards)]}],
            }
        )
    return rows


def main() -> None:
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument(
        "--peers",
        help="the Python of an environment with vllm; without it, the baseline runs on transformers",
    )
    parser.add_argument("--prompts", type=int, default=8, help="split over two users with 250-token profiles")
    args, texts = initialize_benchmark(parser)
    model_args = ModelConfig(args.model, dtype=args.dtype, use_peft=True, lora_target_modules=["all-linear"])

    judge = LabelJudge(ResidentModel(args.model, args.dtype), min_label_mass=0)
    baseline_model: LabelModel
    if args.peers:
        baseline_model = create_engine(args.peers, args.model, args.dtype)
    else:
        baseline_model = TransformersModel(args.model, args.dtype, share_prefixes=False)
    implementations: dict[str, Callable[[list[Task]], int]] = {
        "ours": partial(run_pipeline, model_args, judge),
        "plain script": partial(run_baseline, model_args, LabelJudge(baseline_model, min_label_mass=0)),
    }

    time_implementations(implementations, [sample_tasks(texts, 1)])  # warm-up
    workloads = [sample_tasks(texts, args.prompts) for _ in range(args.repeats)]
    timings = time_implementations(implementations, workloads)
    print_timings(timings, {name: f"{sum(timing.outputs)} pairs in all" for name, timing in timings.items()})


if __name__ == "__main__":
    main()
