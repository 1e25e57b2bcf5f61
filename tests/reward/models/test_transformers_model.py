import json
import pickle
from collections import Counter
from itertools import chain, product

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from reward.chat import parse_chat
from reward.errors import InputError
from reward.models.embedding import Embedder
from reward.models.prefix_sharing.architectures import PREFIX_SHARING_MODEL_TYPES
from reward.models.protocol import GenerationRequest, SamplingParams
from reward.models.transformers_model import TransformersModel

ARCHITECTURES = ["gemma3_text", "llama", "mistral", "qwen2", "qwen3", "gpt2", "lfm2"]
PREFIXES = ("", "A long shared start. " * 25)
BRANCHES = ("Then a branch of its own. ", "Then a branch of its own. " * 20)
SUFFIXES = ("One?", "Two, and longer?", "One?")
CHATS = [parse_chat("".join(segments)) for segments in product(PREFIXES, BRANCHES, SUFFIXES)]


def compute_reference_logprobs(model, tokenizer, chats):
    """Compute the log-probability of "Yes" with an ordinary forward pass per chat."""
    variants = [tokenizer.encode(text) for text in ("Yes", "yes", "YES", " Yes", " yes", " YES")]
    label_token_ids = [token_ids[0] for token_ids in variants if len(token_ids) == 1]
    logprobs = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
        )
        with torch.no_grad():
            probabilities = model(**inputs).logits[0, -1].softmax(-1)
        logprobs.append([probabilities[label_token_ids].sum().log().item()])
    return np.array(logprobs)


def compute_yes_logprobs(model, chats):
    return model.label_logprobs(chats, ["Yes"]).logprobs


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_label_logprobs_match_unbatched_forward_passes(create_tiny_model, architecture):
    model_directory = create_tiny_model(architecture)
    reference_model = AutoModelForCausalLM.from_pretrained(model_directory, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    expected = compute_reference_logprobs(reference_model, tokenizer, CHATS)
    for batch_tokens in (37, 4096):
        model = TransformersModel(model_directory, "float32", batch_tokens=batch_tokens)
        assert model.shares_prefixes == (architecture in PREFIX_SHARING_MODEL_TYPES)
        assert compute_yes_logprobs(model, CHATS) == pytest.approx(expected, abs=1e-4)
        assert compute_yes_logprobs(model, CHATS[::-2]) == pytest.approx(expected[::-2], abs=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_completions_match_transformers_generate(create_tiny_model, architecture):
    model_directory = create_tiny_model(architecture)
    model = TransformersModel(model_directory, "float32", batch_tokens=100)
    reference_model = AutoModelForCausalLM.from_pretrained(model_directory, attn_implementation="eager")
    requests = [GenerationRequest(chat, n) for n, chat in enumerate(CHATS[::4], start=1)]

    for request, samples in zip(requests, model.generate(requests, SamplingParams(30)), strict=True):
        input_ids = torch.tensor(model.template.encode_prompts([request.chat]))
        output_ids = reference_model.generate(input_ids, max_new_tokens=30, do_sample=False)
        completion_ids = output_ids[0, input_ids.shape[1] :]
        expected = model.template.tokenizer.decode(completion_ids, skip_special_tokens=True)
        assert [sample.text for sample in samples] == [expected] * request.n


@pytest.mark.parametrize("steps_per_plan", [1, 7], ids=["as on a CPU", "as on a GPU"])
def test_samples_depend_only_on_their_seed_while_other_rows_finish(smollm, monkeypatch, steps_per_plan):
    monkeypatch.setattr("reward.models.prefix_sharing.decoding.get_steps_per_plan", lambda _: steps_per_plan)
    prompts = ["Say hi.", "Reply with one word: what is 2+2?", "Say bye.", "Describe the sea at length."]
    requests = [GenerationRequest(parse_chat(prompt), n=2, seed=seed) for seed, prompt in enumerate(prompts)]
    sampling_params = SamplingParams(24, temperature=0.8)
    padded_model = TransformersModel(smollm.name, "float32", share_prefixes=False)

    generations = smollm.generate(requests, sampling_params)
    assert generations == padded_model.generate(requests, sampling_params)
    assert generations[3:] == smollm.generate(requests[3:], sampling_params)
    assert {sample.finished for sample in chain.from_iterable(generations)} == {True, False}
    assert generations[3][0] != generations[3][1]


def test_token_frequencies_follow_the_temperature_scaled_top_k_distribution(create_tiny_model, tiny_model):
    sample_count = 1000
    input_ids = torch.tensor(tiny_model.template.encode_prompts(CHATS[:1]))
    reference_model = AutoModelForCausalLM.from_pretrained(create_tiny_model())
    top_logits, top_token_ids = reference_model(input_ids).logits[0, -1].detach().topk(3)
    expected = (top_logits / 0.2).softmax(0).tolist()

    sampling_params = SamplingParams(max_new_tokens=1, temperature=0.2, top_k=3)
    [samples] = tiny_model.generate([GenerationRequest(CHATS[0], sample_count)], sampling_params)
    text_counts = Counter(sample.text for sample in samples)
    top_texts = [tiny_model.template.tokenizer.decode(token_id) for token_id in top_token_ids]
    assert [text_counts[text] / sample_count for text in top_texts] == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_a_schema_is_enforced_on_random_weights(create_tiny_model, architecture):
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 3}},
        "required": ["n"],
        "additionalProperties": False,
    }
    model = TransformersModel(create_tiny_model(architecture))
    request = GenerationRequest(CHATS[0], n=4, schema=schema)
    [samples] = model.generate([request], SamplingParams(20, temperature=1))
    for sample in samples:
        assert sample.finished
        assert json.loads(sample.text)["n"] in (1, 2, 3)


def test_a_lora_adapter_loads_as_a_model(create_tiny_model, tiny_model, tmp_path):
    lora_config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft_model = get_peft_model(AutoModelForCausalLM.from_pretrained(create_tiny_model()), lora_config).eval()
    peft_model.save_pretrained(tmp_path)
    expected = compute_reference_logprobs(peft_model, tiny_model.template.tokenizer, CHATS)

    logprobs = compute_yes_logprobs(TransformersModel(tmp_path, "float32"), CHATS)
    assert logprobs == pytest.approx(expected, abs=1e-4)
    assert logprobs != pytest.approx(compute_yes_logprobs(tiny_model, CHATS), abs=1e-2)


def test_pickling_omits_the_weights(tiny_model):
    expected = compute_yes_logprobs(tiny_model, CHATS[:2])
    unpickled_model = pickle.loads(pickle.dumps(tiny_model))
    assert "model" not in vars(unpickled_model)
    assert compute_yes_logprobs(unpickled_model, CHATS[:2]) == pytest.approx(expected)


def test_hub_kernels_are_used_only_if_enabled(create_tiny_model, kernel_requests, monkeypatch):
    Embedder()(["Hi"])
    compute_yes_logprobs(TransformersModel(create_tiny_model()), CHATS[:1])
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    compute_yes_logprobs(TransformersModel(create_tiny_model()), CHATS[:1])
    assert kernel_requests == [False, False, True]


def test_a_directory_without_a_config_raises(tmp_path):
    with pytest.raises(InputError, match="is not a model"):
        TransformersModel(tmp_path)


def test_a_model_without_a_chat_template_raises(nli_judge):
    with pytest.raises(InputError, match=r"deberta.* has no chat template"):
        TransformersModel(nli_judge.checkpoint.name)


def test_a_prompt_longer_than_the_context_raises(tiny_model):
    with pytest.raises(InputError, match="context of 2048"):
        tiny_model.generate([GenerationRequest(parse_chat("word " * 3000))], SamplingParams(1))
