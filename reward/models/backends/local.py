"""The base class of the backends that load a checkpoint: prompts, label tokens and stop tokens."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

from reward.chat import Chat
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.models.checkpoints import Checkpoint, LazyWeights, find_file
from reward.models.completion_decoder import CompletionDecoder
from reward.models.message_formats import has_tool_use
from reward.models.protocol import Generation, GenerationRequest
from reward.models.template import ChatTemplate
from reward.storage.atomic_io import read_json

DEFAULT_CONTEXT_LENGTH = 8192


class LocalModel(LazyWeights):
    """The tokenization that the transformers and vLLM backends share.

    Args:
        checkpoint: The checkpoint of a causal language model.

    Raises:
        InputError: If the checkpoint has no chat template, or one that omits text messages.
    """

    has_logprobs = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.name = checkpoint.name
        self.template = ChatTemplate(checkpoint.tokenizer, self.name)
        if "PROBE_USER" not in self.template.render([{"role": "user", "content": "PROBE_USER"}]):
            raise InputError(
                f"The chat template of {self.name} omits a message whose `content` is a string. "
                "Use a model whose template accepts text messages."
            )
        self.fingerprint = checkpoint.fingerprint
        # Stored keys of other models stay valid, because neither value affects their outputs.
        if self.template.answer_prefix or (checkpoint.base and checkpoint.config.sub_configs):
            class_name = checkpoint.generative_class.__name__
            self.fingerprint = compute_hash(checkpoint.fingerprint, self.template.answer_prefix, class_name)
        self._decoder = CompletionDecoder(self.template)
        self._token_ids_by_label: dict[str, list[int]] = {}
        self._text_config = checkpoint.config.get_text_config()
        max_positions = getattr(self._text_config, "max_position_embeddings", None)
        self.context_length: int = max_positions or DEFAULT_CONTEXT_LENGTH

    def count_tokens(self, chats: Sequence[Chat]) -> list[int]:
        """Return the token count of each chat, formatted as a prompt."""
        return [len(prompt) for prompt in self.template.encode_prompts(chats, skip_reasoning=True)]

    def _encode_requests(self, requests: Sequence[GenerationRequest], max_new_tokens: int) -> list[list[int]]:
        """Tokenize prompts for sampling. A schema constrains the first token, so it excludes reasoning."""
        prompts = []
        for has_schema, group in groupby(requests, lambda request: bool(request.schema)):
            prompts += self.template.encode_prompts([request.chat for request in group], has_schema)
        self._validate_lengths(prompts, max_new_tokens)
        return prompts

    def _encode_label_prompts(self, chats: Sequence[Chat], max_new_tokens: int) -> list[list[int]]:
        """Tokenize prompts whose next token is the first of the answer."""
        prompts = self.template.encode_prompts(chats, skip_reasoning=True)
        self._validate_lengths(prompts, max_new_tokens)
        return prompts

    def _validate_lengths(self, prompts: Sequence[list[int]], max_new_tokens: int) -> None:
        max_prompt_length = max(map(len, prompts), default=0)
        if max_prompt_length + max_new_tokens > self.context_length:
            raise InputError(
                f"A prompt of {max_prompt_length} tokens and max_new_tokens={max_new_tokens} exceed "
                f"{self.name}'s context of {self.context_length}. Shorten the prompt or the completion."
            )

    def _decode_completion(
        self, request: GenerationRequest, token_ids: list[int], finished: bool
    ) -> Generation:
        text_ids = token_ids
        # A stop token need not be special, and then decoding would keep it.
        if token_ids and token_ids[-1] in self._stop_token_ids and not has_tool_use(request.chat):
            text_ids = token_ids[:-1]
        if request.schema:
            tokenizer = self.template.tokenizer
            text = tokenizer.decode(text_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            return Generation(text, finished)
        return Generation(self._decoder.decode(text_ids, request.chat), finished, token_ids=token_ids)

    def _find_label_token_ids(self, label: str) -> list[int]:
        """Return the IDs of the case and whitespace variants of `label` that are a single token."""
        if label in self._token_ids_by_label:
            return self._token_ids_by_label[label]
        label_token_ids = set()
        for variant in {label, label.lower(), label.upper()}:
            for text in (variant, f" {variant}"):
                token_ids = self.template.tokenizer.encode(text, add_special_tokens=False)
                if len(token_ids) == 1:
                    label_token_ids.add(token_ids[0])
        if not label_token_ids:
            raise InputError(f"{self.name} has no single token for the label {label!r}. Use another model.")
        self._token_ids_by_label[label] = sorted(label_token_ids)
        return self._token_ids_by_label[label]

    @cached_property
    def _stop_token_ids(self) -> set[int]:
        """The end-of-turn token, and the end-of-sequence tokens of the tokenizer and generation config."""
        token_ids = [self.template.end_of_turn_token_id, self.template.tokenizer.eos_token_id]
        base = self.checkpoint.base or self.checkpoint
        config_path = find_file(base.name, "generation_config.json", base.revision)
        if config_path:
            eos_token_id = read_json(config_path).get("eos_token_id")
            token_ids += eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
        return {token_id for token_id in token_ids if token_id is not None}
