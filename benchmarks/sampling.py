"""Times sampling 8 completions of prompts that have a long profile, against `generate` of transformers."""

from collections.abc import Callable

from transformers import AutoModelForCausalLM

from benchmarks.inputs import create_parser, initialize_benchmark, load_benchmark_model
from benchmarks.timing import print_timings, time_implementations
from reward.chat import Chat, parse_chat
from reward.checklist.prompts import with_profile
from reward.models.protocol import GenerationRequest, SamplingParams

COMPLETION_COUNT = 8
TEMPERATURE = 0.8
TOP_K = 50


def main() -> None:
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("--profile_tokens", type=int, default=1000)
    parser.add_argument("--new_tokens", type=int, default=64)
    parser.add_argument("--prompts", type=int, default=1, help="number of prompts in a call")
    args, texts = initialize_benchmark(parser)
    model = load_benchmark_model(args)
    baseline_model = model.checkpoint.load(AutoModelForCausalLM)
    sampling_params = SamplingParams(args.new_tokens, TEMPERATURE)

    def sample_with_prefix_sharing(chats: list[Chat]) -> None:
        model.generate([GenerationRequest(chat, COMPLETION_COUNT) for chat in chats], sampling_params)

    def sample_with_transformers(chats: list[Chat]) -> None:
        prompts = {"input_ids": model.template.encode_prompts(chats)}
        batch = model.template.tokenizer.pad(prompts, padding_side="left", return_tensors="pt")
        baseline_model.generate(
            **batch.to(baseline_model.device),
            max_new_tokens=args.new_tokens,
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=TOP_K,
            num_return_sequences=COMPLETION_COUNT,
        )

    def sample_chats(profile_tokens: int) -> list[Chat]:
        prompts = [parse_chat(texts.sample_query()) for _ in range(args.prompts)]
        return [with_profile(prompt, texts.sample_text(profile_tokens)) for prompt in prompts]

    implementations: dict[str, Callable[[list[Chat]], None]] = {
        "ours": sample_with_prefix_sharing,
        "generate": sample_with_transformers,
    }
    # The second token count compiles kernels for any count.
    warmup_lengths = [args.profile_tokens, args.profile_tokens + 1] if args.compile else [1]
    time_implementations(implementations, [sample_chats(length) for length in warmup_lengths])
    workloads = [sample_chats(args.profile_tokens) for _ in range(args.repeats)]
    print_timings(time_implementations(implementations, workloads))


if __name__ == "__main__":
    main()
