"""Tokenizing chats, with thinking disabled where possible and with the special tokens in messages escaped."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property, partial
from os.path import commonprefix
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from reward.chat import Chat, SpecialTokenEscaper
from reward.errors import InputError
from reward.models.message_formats import (
    escape_strings,
    has_tool_use,
    inline_tool_use,
    link_tool_results,
    merge_repeated_roles,
    remove_system_role,
    split_parallel_calls,
)
from reward.models.probe_chats import (
    PROBE_CALL,
    PROBE_PROMPT,
    PROBE_SYSTEM_CHAT,
    PROBE_TOOL_CHAT,
    PROBE_TOOL_WORDS,
    PROBE_TOOLS,
)
from reward.models.prompt_encoder import PromptEncoder
from reward.models.protocol import Generation
from reward.reasoning import REASONING_END_TAG, REASONING_START_TAG
from reward.tool_use import JsonObject, format_completion, parse_completion, split_tools

COMPLETION_PLACEHOLDER = "ANSWER"
# What a template prints as today's date. The real date would change scores and training keys at midnight.
TEMPLATE_DATE = datetime(2026, 1, 1)
DATE_DIRECTIVES = ("%a", "%A", "%b", "%B", "%d", "%F", "%H", "%I", "%m", "%M", "%p", "%S", "%y", "%Y")

# What a Jinja template raises for messages that it was not written for.
RENDERING_ERRORS = (TemplateError, TypeError)


class FormattedChat(NamedTuple):
    """The arguments that a chat template received, and the text that it gave."""

    messages: Chat
    tools: list[JsonObject] | None
    text: str


def create_token_escaper(tokenizer: PreTrainedTokenizerBase) -> SpecialTokenEscaper:
    """Create an escaper for the special tokens of a tokenizer.

    Args:
        tokenizer: The tokenizer that will encode the escaped text.

    Returns:
        A function from text to escaped text.
    """
    special_tokens = []
    for token in tokenizer.added_tokens_decoder.values():
        # `special` is not sufficient: Qwen3 declares <think> and <tool_call> as ordinary added tokens.
        if token.special or token.content.startswith(("<", "[")):
            special_tokens.append(token.content)
    return SpecialTokenEscaper(special_tokens)


class ChatTemplate:
    """A tokenizer's chat template, applied identically in inference and in training.

    Args:
        tokenizer: A tokenizer that has a chat template.
        model_name: The name of the model, for error messages.
        template_kwargs: Variables for the template, such as `enable_thinking`.

    Attributes:
        escape_text: Escapes the tokenizer's special tokens in a string.

    Raises:
        InputError: If `tokenizer` has no chat template.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        model_name: str,
        template_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{model_name} has no chat template. Use an instruction-tuned model.")
        self.tokenizer = tokenizer
        self.model_name = model_name
        self.escape_text = create_token_escaper(tokenizer)
        self._template_kwargs = {"enable_thinking": False, **(template_kwargs or {})}

    def encode_prompts(self, chats: Sequence[Chat], skip_reasoning: bool = False) -> list[list[int]]:
        """Tokenize prompts.

        Args:
            chats: The messages of each prompt.
            skip_reasoning: Whether to append `answer_prefix`, so that the next token starts the answer.

        Returns:
            The token IDs of each chat, up to the start of the assistant's completion.
        """
        suffix = self.answer_prefix if skip_reasoning else ""
        return self._prompt_encoder.encode_chats(chats, suffix)

    def encode_completion(self, completion: Generation) -> list[int]:
        """Return the token IDs that follow a prompt: those that were sampled, or else those of the text.

        Args:
            completion: If it has no `token_ids`, its text follows `answer_prefix`, with its tool calls in
                the model's own format. It ends with the end-of-turn token only if it is finished.
        """
        if completion.token_ids is not None:
            return list(completion.token_ids)
        messages = self.escape_messages(parse_completion(completion.text))
        if has_tool_use(messages) and self.has_tool_format:
            with suppress(*RENDERING_ERRORS):
                return self._encode_tool_turn(self._link_tool_results(messages))
        if any(message["role"] == "tool" for message in messages):
            # Inside the assistant's turn, a result would teach the model to invent results.
            return self._encode_tool_turn(inline_tool_use(messages, None))
        [token_ids] = self._tokenize_texts([self.answer_prefix + format_completion(messages)])
        return [*token_ids, self.end_of_turn_token_id] if completion.finished else token_ids

    def encode_answer(self, text: str) -> list[int]:
        """Return the token IDs of a finished answer to a prompt that was encoded with `skip_reasoning`."""
        [token_ids] = self._tokenize_texts([self.escape_text(text)])
        return [*token_ids, self.end_of_turn_token_id]

    @cached_property
    def has_system_role(self) -> bool:
        """Whether the template prints a system message. If not, its text goes in the first user turn."""
        with suppress(*RENDERING_ERRORS):
            return "PROBE_SYSTEM" in self._apply_template(PROBE_SYSTEM_CHAT, None, True)
        return False

    @cached_property
    def has_tool_format(self) -> bool:
        """Whether the template prints tool definitions, calls and results. If not, they become text."""
        with suppress(*RENDERING_ERRORS):
            text = self._apply_template(link_tool_results(PROBE_TOOL_CHAT), PROBE_TOOLS, True)
            return all(word in text for word in PROBE_TOOL_WORDS)
        return False

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether a prompt ends inside a reasoning block, so that every completion starts with reasoning."""
        return self.render(PROBE_PROMPT, add_generation_prompt=True).rstrip().endswith(REASONING_START_TAG)

    @cached_property
    def answer_prefix(self) -> str:
        """The text between a prompt and an answer that has no reasoning. It is empty for most models.

        It closes a reasoning block that the template opens, or selects gpt-oss's `final` channel.
        """
        prompt_text = self.render(PROBE_PROMPT, add_generation_prompt=True)
        turn_start, _ = self.split_template(PROBE_PROMPT)
        prefix = turn_start[len(prompt_text) :] if turn_start.startswith(prompt_text) else ""
        if self.opens_reasoning:
            return prefix if REASONING_END_TAG in prefix else f"\n{REASONING_END_TAG}\n\n"
        # Some templates of models that never reason print an empty block in a finished turn.
        has_special_token = self.escape_text(prefix) != prefix
        return prefix if has_special_token and REASONING_START_TAG not in prefix else ""

    @cached_property
    def end_of_turn_token_id(self) -> int:
        """The ID of the first special token after a completion, or else of the end-of-sequence token."""
        _, suffix = self.split_template(PROBE_PROMPT)
        [suffix_ids] = self._tokenize_texts([suffix])
        added_tokens = self.tokenizer.added_tokens_decoder
        for token_id in suffix_ids:
            if token_id in added_tokens and added_tokens[token_id].special:
                return token_id
        return self.tokenizer.eos_token_id

    def escape_messages(self, chat: Chat) -> Chat:
        """Return a copy of `chat` with the special tokens escaped in every field of every message."""
        return escape_strings(chat, self.escape_text)

    def split_template(self, prompt: Chat) -> tuple[str, str]:
        """Render the text around a completion.

        Args:
            prompt: The messages before the completion.

        Returns:
            The text before the completion, and the text after it.
        """
        text = self.render([*prompt, {"role": "assistant", "content": COMPLETION_PLACEHOLDER}])
        prefix, _, suffix = text.rpartition(COMPLETION_PLACEHOLDER)
        return prefix, suffix

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        """Apply the chat template, after rewriting the messages that it does not accept.

        Args:
            chat: The messages. Special tokens in them are escaped.
            add_generation_prompt: Whether to append the start of an assistant turn.

        Returns:
            The formatted text.

        Raises:
            InputError: If the template rejects the order of the roles.
        """
        return self.format_chat(chat, add_generation_prompt).text

    def format_chat(self, chat: Chat, add_generation_prompt: bool) -> FormattedChat:
        """Return the text of `render`, with the messages and tools from which a server renders the same."""
        messages, tools = split_tools(self.escape_messages(chat))
        if has_tool_use(chat):
            if self.has_tool_format:
                with suppress(*RENDERING_ERRORS):
                    return self._render_messages(
                        self._link_tool_results(messages), tools, add_generation_prompt
                    )
            messages = inline_tool_use(messages, tools)
        with suppress(TemplateError):
            return self._render_messages(messages, None, add_generation_prompt)
        try:
            return self._render_messages(merge_repeated_roles(messages), None, add_generation_prompt)
        except TemplateError:
            roles = ", ".join(message["role"] for message in chat)
            raise InputError(
                f"The chat template of {self.model_name} rejects a conversation with the roles {roles}. "
                "Start each conversation with a user message, after at most one system message."
            ) from None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_prompt_encoder"}

    @cached_property
    def _prompt_encoder(self) -> PromptEncoder:
        return PromptEncoder(partial(self.render, add_generation_prompt=True), self._tokenize_texts)

    @cached_property
    def _has_parallel_calls(self) -> bool:
        """Whether a turn can have two calls. Llama's template rejects it, and gpt-oss's prints the first."""
        chat = [*PROBE_PROMPT, {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL] * 2}]
        with suppress(*RENDERING_ERRORS):
            return self._apply_template(link_tool_results(chat), None, False).count("PROBE_VALUE") == 2
        return False

    def _link_tool_results(self, messages: Chat) -> Chat:
        linked_messages = link_tool_results(messages)
        return linked_messages if self._has_parallel_calls else split_parallel_calls(linked_messages)

    def _render_messages(
        self, messages: Chat, tools: list[JsonObject] | None, add_generation_prompt: bool
    ) -> FormattedChat:
        if any(message["role"] == "system" for message in messages) and not self.has_system_role:
            messages = remove_system_role(messages)
        return FormattedChat(messages, tools, self._apply_template(messages, tools, add_generation_prompt))

    def _apply_template(
        self, messages: Chat, tools: list[JsonObject] | None, add_generation_prompt: bool
    ) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=_fix_date(self.tokenizer.get_chat_template(tools=tools)),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **self._template_kwargs,
        )

    def _encode_tool_turn(self, messages: Chat) -> list[int]:
        """Tokenize the messages of a completion that has tool calls, and any results."""
        prompt_text = self._apply_template(PROBE_PROMPT, None, True)
        chat_text = self._apply_template([*PROBE_PROMPT, *messages], None, False).rstrip()
        if chat_text.startswith(prompt_text):
            [token_ids] = self._tokenize_texts([chat_text.removeprefix(prompt_text)])
            return token_ids
        # The prompt ends with a reasoning block, or its start, that the template omits from this turn.
        prompt_ids, chat_ids, prefix_ids = self._tokenize_texts([prompt_text, chat_text, self.answer_prefix])
        shared_length = len(commonprefix([prompt_ids, chat_ids]))  # noqa: RUF071
        return prefix_ids + chat_ids[shared_length:]

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        encoding = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return encoding["input_ids"]


@cache
def _fix_date(template: str) -> str:
    """Shadow transformers' `strftime_now` with a macro. A function cannot be passed to a template."""
    if "strftime_now" not in template:
        return template
    expression = f"format | replace('%-d', '{TEMPLATE_DATE.day}')"
    for directive in DATE_DIRECTIVES:
        expression += f" | replace('{directive}', '{TEMPLATE_DATE.strftime(directive)}')"
    return "{% macro strftime_now(format) %}{{ " + expression + " }}{% endmacro %}\n" + template
