"""Prefix sharing reproduces transformers' own forward pass, for every supported type of model."""

import copy
import logging
from itertools import product

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from trl.trainer.utils import add_fused_lm_head

from alignment.training.prefix_sharing import enable_prefix_sharing
from alignment.training.trl_compat import expose_text_backbone
from reward.chat import parse_chat
from reward.models.prefix_sharing.architectures import (
    PREFIX_SHARING_MODEL_TYPES,
    find_sharing_obstacle,
    get_text_model,
    has_experts,
)
from reward.models.prefix_sharing.attention import enable_shared_attention
from reward.models.prefix_sharing.decoding import decode_with_shared_prefixes
from reward.models.prefix_sharing.kv_cache import SharedPromptKVCache
from reward.models.prefix_sharing.logprobs import compute_logprobs_with_shared_prefixes
from reward.models.prefix_sharing.token_sampler import TokenSampler
from reward.models.prefix_sharing.tree import PrefixTree
from reward.models.prefix_sharing.tree_forward import TreeForward
from reward.models.protocol import GenerationRequest, SamplingParams
from reward.models.transformers_model import TransformersModel
from tests.model_families import EXPERTS, MODEL_FAMILIES, SLIDING, TEXT, ModelFamily

VOCAB_SIZE = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FAMILIES = {
    **MODEL_FAMILIES,
    "Qwen2": ModelFamily("Qwen2ForCausalLM", "", "", TEXT),
    "Mixtral": ModelFamily("MixtralForCausalLM", "", "", {**TEXT, **EXPERTS, "sliding_window": 24}),
    "Ministral 3": ModelFamily("Ministral3ForCausalLM", "", "", TEXT),
    "Qwen3.5-MoE": ModelFamily(
        "Qwen3_5MoeForCausalLM",
        "",
        "",
        {
            **MODEL_FAMILIES["Qwen3.5"].text_config,
            "layer_types": ["full_attention", "linear_attention"],
            "num_experts": 2,
            "num_experts_per_tok": 1,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 16,
        },
    ),
}
# Real checkpoints' features, scaled down so that short sequences exercise them.
OVERRIDES = {
    "Llama 4": {"no_rope_layers": [1, 0], "attention_chunk_size": 20, "floor_scale": 8, "attn_scale": 0.5},
    "Gemma 2": {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 1.0},
    "Gemma 4": {
        "num_hidden_layers": 4,
        "layer_types": SLIDING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "final_logit_softcapping": 1.0,
    },
    "Ministral 3": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "llama_4_scaling_beta": 0.5,
            "original_max_position_embeddings": 8,
        }
    },
}


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def create_prompts():
    generator = torch.Generator().manual_seed(0)

    def sample_segments(*lengths):
        return [torch.randint(3, VOCAB_SIZE, (length,), generator=generator).tolist() for length in lengths]

    segments = product(sample_segments(1, 70), sample_segments(2, 35), sample_segments(0, 3))
    return [prefix + branch + suffix for prefix, branch, suffix in segments]


PROMPTS = create_prompts()


def create_config(name):
    family = FAMILIES[name]
    token_ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    options = {**family.text_config, **token_ids, "vocab_size": VOCAB_SIZE, **OVERRIDES.get(name, {})}
    if family.other_configs:
        options = {"text_config": options, **family.other_configs}
    model_type = getattr(transformers, family.architecture).config_class.model_type
    return AutoConfig.for_model(model_type, **copy.deepcopy(options))


@pytest.fixture(scope="module", params=FAMILIES)
def reference_model(request):
    torch.manual_seed(0)
    model_class = getattr(transformers, FAMILIES[request.param].architecture)
    return model_class(create_config(request.param)).to(DEVICE).eval()


@pytest.fixture(scope="module")
def shared_model(reference_model):
    model = copy.deepcopy(reference_model)
    enable_shared_attention(model)
    return model


@torch.no_grad()
def compute_logits(model, token_ids):
    return model(input_ids=torch.tensor([token_ids], device=DEVICE), use_cache=False).logits[0]


def test_every_supported_type_has_a_family():
    configs = [create_config(name) for name in FAMILIES]
    assert [find_sharing_obstacle(config) for config in configs] == [None] * len(configs)
    assert {config.get_text_config().model_type for config in configs} == PREFIX_SHARING_MODEL_TYPES


def test_logprobs_match_separate_forward_passes(reference_model, shared_model):
    expected = torch.stack([compute_logits(reference_model, prompt)[-1].log_softmax(0) for prompt in PROMPTS])
    tree = PrefixTree.from_sequences(PROMPTS)
    for chunk_tokens in (41, 4096):
        with torch.inference_mode():
            logprobs = compute_logprobs_with_shared_prefixes(shared_model, tree, [5, 9], chunk_tokens, False)
        torch.testing.assert_close(logprobs, expected[:, [5, 9]], atol=1e-4, rtol=0)


def test_ordinary_inputs_have_unchanged_logits(reference_model, shared_model):
    expected = compute_logits(reference_model, PROMPTS[-1])
    torch.testing.assert_close(compute_logits(shared_model, PROMPTS[-1]), expected)


def test_every_decoding_step_matches_a_forward_pass(reference_model, shared_model):
    prompts = [PROMPTS[index] for index in (7, 6, 0)]
    sample_counts = [1, 2, 1]
    requests = [GenerationRequest([], n, seed) for seed, n in enumerate(sample_counts)]
    logits_by_row = [[] for _ in range(sum(sample_counts))]

    class RecordingSampler(TokenSampler):
        def append_next_tokens(self, rows, logits_RV):
            for row, logits in zip(rows, logits_RV, strict=True):
                logits_by_row[row].append(logits.clone())
            self.finished[0] = len(logits_by_row[0]) >= 2  # so that the cache is compacted
            return super().append_next_tokens(rows, logits_RV)

    sampler = RecordingSampler(requests, SamplingParams(8, temperature=1), set(), None)
    with torch.inference_mode():
        decode_with_shared_prefixes(shared_model, prompts, sample_counts, sampler, 50)

    row_prompts = [prompts[0], prompts[1], prompts[1], prompts[2]]
    for prompt, completion, logits in zip(row_prompts, sampler.completion_ids, logits_by_row, strict=True):
        expected = compute_logits(reference_model, prompt + completion)[len(prompt) - 1 : -1]
        torch.testing.assert_close(torch.stack(logits), expected, atol=1e-4, rtol=0)


def test_a_decoding_step_can_be_captured_as_a_cuda_graph(shared_model):
    """A capture forbids reading a tensor's value, and creating a tensor from Python values."""
    if has_experts(shared_model):
        pytest.skip("experts run eagerly")
    with torch.inference_mode():
        prefill = TreeForward(shared_model, PrefixTree.from_sequences(PROMPTS[:2]), cache_all_nodes=True)
        prefill.compute_leaf_states(50)
        cache = SharedPromptKVCache(prefill, [1, 1], max_steps=4)
        cache.plan_steps([0, 1], stop_step=4)
        inputs = (torch.tensor([5, 6], device=DEVICE), torch.tensor(0, device=DEVICE))
        with OperatorRecorder() as recorder:
            cache.compute_logits(shared_model, *inputs)
    assert "embedding" in recorder.names
    assert recorder.names.isdisjoint({"_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh"})


def test_training_has_the_gradients_of_the_padded_batch(reference_model):
    input_ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in PROMPTS[1:5]], batch_first=True)
    input_ids = input_ids.to(DEVICE)
    inputs = {"input_ids": input_ids, "attention_mask": (input_ids > 0).long(), "fused_lm_head": True}
    inputs["labels"] = input_ids.masked_fill(input_ids == 0, -100)
    if hasattr(reference_model.config, "num_experts_per_tok"):
        inputs |= {"output_router_logits": True, "router_aux_loss_coef": 1.0}

    def compute_gradient(shares_prefixes):
        model = copy.deepcopy(reference_model).train()
        add_fused_lm_head(model)
        expose_text_backbone(model)
        if shares_prefixes:
            enable_prefix_sharing(model)
        token_counts = []
        embedding = model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, args: token_counts.append(args[0].numel()))
        model(**inputs).loss.backward()
        gradients = [
            parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None
        ]
        return torch.cat(gradients), token_counts[0]

    expected, _ = compute_gradient(shares_prefixes=False)
    gradient, token_count = compute_gradient(shares_prefixes=True)
    torch.testing.assert_close(gradient, expected, atol=1e-4, rtol=1e-3)
    assert token_count == len(PrefixTree.from_sequences(PROMPTS[1:5]))


def test_the_last_layer_runs_only_the_tokens_that_are_read(shared_model):
    tree = PrefixTree.from_sequences(PROMPTS)
    last_layer = get_text_model(shared_model).layers[-1]
    mlp = getattr(last_layer, "mlp", None) or last_layer.feed_forward
    token_counts = []
    hook = mlp.register_forward_hook(lambda _, args, output: token_counts.append(args[0].shape[1]))
    with hook, torch.inference_mode():
        compute_logprobs_with_shared_prefixes(shared_model, tree, [5], 4096, False)
    assert token_counts == [len(PROMPTS)]


def test_a_batch_dependent_rope_type_is_an_obstacle():
    config = AutoConfig.for_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    assert "'dynamic'" in find_sharing_obstacle(config)


def test_the_slow_path_is_reported_once(create_tiny_model, caplog):
    model = TransformersModel(create_tiny_model("gpt2"))
    with caplog.at_level(logging.WARNING, "reward"):
        for _ in range(2):
            model.label_logprobs([parse_chat("Tea?")], ["Yes"])
            del model.model
    assert caplog.text.count("without prefix sharing, because its model_type 'gpt2' is not supported") == 1


def test_padded_batches_have_float32_label_logits(create_tiny_model):
    model = TransformersModel(create_tiny_model(), "bfloat16", share_prefixes=False)
    chat = parse_chat("Tea?")
    input_ids = torch.tensor(model.template.encode_prompts([chat]), device=model.model.device)
    hidden_state = model.model.base_model(input_ids).last_hidden_state[0, -1]
    logits = model.model.lm_head.weight.float() @ hidden_state.float()
    yes_logit, no_logit = (logits[model._find_label_token_ids(label)].logsumexp(0) for label in ("Yes", "No"))

    [[yes_logprob, no_logprob]] = model.label_logprobs([chat], ["Yes", "No"]).logprobs
    assert yes_logprob - no_logprob == pytest.approx((yes_logit - no_logit).item(), abs=1e-5)
