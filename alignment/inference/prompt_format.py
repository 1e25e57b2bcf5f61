"""The messages from which a server renders the same prompt as a run's training did."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from alignment.storage.output_directory import CONFIG_FILE, MODEL_DIRECTORY, TRAINING_RECORD_FILE
from reward.chat import COMMON_SPECIAL_TOKEN_PREFIXES, Chat, SpecialTokenEscaper
from reward.models.message_formats import escape_strings, remove_system_role, serialize_tool_arguments
from reward.models.probe_chats import PROBE_PROMPT, PROBE_TOOLS
from reward.storage.atomic_io import read_json
from reward.storage.run_config import read_config
from reward.tool_use import JsonObject, split_tools

if TYPE_CHECKING:
    from reward.models.template import ChatTemplate

TOKENIZER_CONFIG_FILE = "tokenizer_config.json"

_escape_common_tokens = SpecialTokenEscaper(COMMON_SPECIAL_TOKEN_PREFIXES)


class PromptArguments(TypedDict):
    """The arguments of `client.chat.completions.create` that determine the prompt.

    Attributes:
        messages: The messages, in OpenAI's format.
        tools: The tool definitions. Absent if there are none, or if only the messages may have them.
        extra_body: The `chat_template_kwargs` of training, such as `enable_thinking`. Absent if the chat
            template reads none.
    """

    messages: Chat
    tools: NotRequired[list[JsonObject]]
    extra_body: NotRequired[dict[str, Any]]


class PromptFormat:
    """Formats chats with the tokenizer and the chat template that a run saved with its policy.

    If the run's `model/` has no tokenizer, the special tokens of common models are escaped instead.

    Args:
        run: The run's output directory.
    """

    def __init__(self, run: Path) -> None:
        self._model_directory = run / MODEL_DIRECTORY
        config = read_config(run) if (run / CONFIG_FILE).exists() else {}
        self._template_kwargs = {"enable_thinking": False, **(config.get("chat_template_kwargs") or {})}
        record_path = self._model_directory / TRAINING_RECORD_FILE
        training_record = read_json(record_path) if record_path.exists() else {}
        self._has_system_role = training_record.get("has_system_role", True)

    @property
    def has_tool_format(self) -> bool:
        """Whether the chat template prints tool use. If not, tools and calls are text in the messages."""
        return self._template is None or self._template.has_tool_format

    def format_chat(self, chat: Chat) -> tuple[Chat, list[JsonObject] | None]:
        """Return the messages and the tools that the chat template received for `chat` in training.

        Raises:
            InputError: If the chat template rejects the order of the roles.
        """
        if self._template is not None:
            formatted_chat = self._template.format_chat(chat, add_generation_prompt=True)
            return formatted_chat.messages, formatted_chat.tools
        messages, tools = split_tools(escape_strings(chat, _escape_common_tokens))
        return messages if self._has_system_role else remove_system_role(messages), tools

    def build_arguments(self, chat: Chat) -> PromptArguments:
        """Return the result of `format_chat` as arguments of OpenAI's API."""
        messages, tools = self.format_chat(chat)
        if any("tool_calls" in message for message in messages):
            messages = serialize_tool_arguments(messages)
        arguments: PromptArguments = {"messages": messages}
        if not tools:
            # These leave the prompt unchanged, and let the server apply `tool_choice` and parse calls.
            _, unprinted_tools = split_tools(chat)
            tools = unprinted_tools if unprinted_tools and self._ignores_tools else None
        if tools:
            arguments["tools"] = tools
        if self._used_template_kwargs:
            arguments["extra_body"] = {"chat_template_kwargs": dict(self._used_template_kwargs)}
        return arguments

    @cached_property
    def _template(self) -> ChatTemplate | None:
        if not (self._model_directory / TOKENIZER_CONFIG_FILE).exists():
            return None
        from transformers import AutoTokenizer

        from reward.models.template import ChatTemplate

        tokenizer = AutoTokenizer.from_pretrained(self._model_directory)
        return ChatTemplate(tokenizer, str(self._model_directory), self._template_kwargs)

    @cached_property
    def _ignores_tools(self) -> bool:
        if self._template is None or self._template.has_tool_format:
            return False
        tokenizer = self._template.tokenizer
        text_with_tools = tokenizer.apply_chat_template(PROBE_PROMPT, tools=PROBE_TOOLS, tokenize=False)
        return text_with_tools == tokenizer.apply_chat_template(PROBE_PROMPT, tokenize=False)

    @cached_property
    def _used_template_kwargs(self) -> dict[str, Any]:
        if self._template is None:
            return self._template_kwargs
        source = str(self._template.tokenizer.chat_template)
        return {name: value for name, value in self._template_kwargs.items() if name in source}
