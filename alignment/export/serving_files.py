"""The files besides the weights that a server needs: tokenizer, chat template, stop tokens and processor."""

import shutil
from copy import deepcopy
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from reward.models.checkpoints import Checkpoint, find_file
from reward.models.template import ChatTemplate

# Training renders every prompt with `enable_thinking=False`, which a server does not pass by default.
THINKING_DEFAULT = "{%- if enable_thinking is not defined %}{%- set enable_thinking = false %}{%- endif %}"
# vLLM loads a multimodal architecture only with its processor, even for text.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
LICENSE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")
SENTENCEPIECE_FILE = "tokenizer.model"  # llama.cpp's converter requires it for some families.


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, directory: Path) -> None:
    """Save a copy of `tokenizer` whose chat templates disable thinking unless a request enables it."""
    tokenizer = deepcopy(tokenizer)
    templates = tokenizer.chat_template
    if isinstance(templates, dict):
        tokenizer.chat_template = {name: _disable_thinking(text) for name, text in templates.items()}
    else:
        tokenizer.chat_template = _disable_thinking(templates)
    tokenizer.save_pretrained(directory)


def configure_generation(model: PreTrainedModel, template: ChatTemplate) -> None:
    """Stop generation at the token that ended each trained completion, and enable the KV cache."""
    configured_ids = model.generation_config.eos_token_id
    if not isinstance(configured_ids, list):
        configured_ids = [configured_ids]
    token_ids = [*configured_ids, template.tokenizer.eos_token_id, template.end_of_turn_token_id]
    stop_token_ids = list(dict.fromkeys(token_id for token_id in token_ids if token_id is not None))
    model.generation_config.eos_token_id = stop_token_ids
    # transformers' trainer disables the cache in the config that it saves with full weights.
    model.generation_config.use_cache = True
    for config in (model.config, model.config.get_text_config()):
        if hasattr(config, "use_cache"):
            config.use_cache = True


def copy_pretrained_files(pretrained: Checkpoint, directory: Path) -> None:
    """Copy the processor, license and SentencePiece files of `pretrained`, which a trainer does not save."""
    for file_name in (*PROCESSOR_FILES, *LICENSE_FILES, SENTENCEPIECE_FILE):
        path = find_file(pretrained.name, file_name, pretrained.revision)
        if path and not (directory / file_name).exists():
            shutil.copyfile(path, directory / file_name)


def _disable_thinking(template: str) -> str:
    if "enable_thinking" not in template or template.startswith(THINKING_DEFAULT):
        return template
    # Jinja's `trim_blocks` removes the first newline after the tag, so it must not be the template's own.
    return f"{THINKING_DEFAULT}\n{template}"
