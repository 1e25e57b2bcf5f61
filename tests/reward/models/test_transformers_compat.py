"""These tests fail when transformers changes a private API that `transformers_compat` uses."""

import pytest
from transformers import AutoConfig, AutoModel
from transformers.integrations import deepspeed

from reward.models.transformers_compat import (
    disable_zero3_init,
    download_optional_file,
    get_attention_implementation,
)

MODEL_SIZES = {
    "vocab_size": 10,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}


class FakeZero3Config:
    def is_zero3(self):
        return True


@pytest.fixture
def zero3_config():
    config = FakeZero3Config()
    deepspeed.set_hf_deepspeed_config(config)
    yield config
    deepspeed.unset_hf_deepspeed_config()


def test_zero3_is_disabled_inside_the_context_and_restored_after_it(zero3_config):
    with disable_zero3_init():
        assert not deepspeed.is_deepspeed_zero3_enabled()
    assert deepspeed.is_deepspeed_zero3_enabled()


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_the_attention_implementation_is_read_from_the_config(implementation):
    model = AutoModel.from_config(AutoConfig.for_model("llama", **MODEL_SIZES))
    model.set_attn_implementation(implementation)
    assert get_attention_implementation(model.config) == implementation


def test_an_existing_hub_file_is_downloaded(smollm):
    assert download_optional_file(smollm.name, "config.json", revision=None).is_file()


def test_a_missing_hub_file_is_none(smollm):
    assert download_optional_file(smollm.name, "adapter_config.json", revision=None) is None
