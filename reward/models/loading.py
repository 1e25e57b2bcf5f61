"""Loading a language model from its name, which also selects its backend.

`NAME` runs on transformers, `vllm:NAME` on vLLM, and `http://host/v1#model` on an OpenAI-compatible server.
The last two take options as a query string: `vllm:NAME?tensor_parallel_size=2`.
"""

from inspect import signature
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import yaml

from reward.errors import InputError
from reward.models.backends.vllm_model import VLLM_PREFIX, VllmModel
from reward.models.device import DTypeLike
from reward.models.protocol import LanguageModel
from reward.models.transformers_model import TransformersModel
from reward.network import is_url, validate_url


def uses_transformers_backend(name: str | Path) -> bool:
    """Return whether the model `name` runs on transformers, rather than on vLLM or a server."""
    return not is_url(name) and not str(name).startswith(VLLM_PREFIX)


def get_model_path(name: str) -> str:
    """Remove the backend prefix and the options from a model name.

    Args:
        name: A model name, such as `vllm:NAME?tensor_parallel_size=2`.

    Returns:
        The model's directory or Hub name.

    Raises:
        InputError: If `name` is a URL, which does not identify any weights.
    """
    if is_url(name):
        raise InputError(
            "A served model cannot be trained, and the model name is a URL. "
            "Pass a model directory or a model on the Hub."
        )
    if uses_transformers_backend(name):
        return name
    return name.removeprefix(VLLM_PREFIX).partition("?")[0]


def parse_model_options(name: str) -> dict[str, Any]:
    """Return the options in the query string of a `vllm:` name. A name of another backend has none."""
    return _parse_options(name.partition("?")[2]) if name.startswith(VLLM_PREFIX) else {}


def replace_model_path(name: str, model_path: str | Path) -> str:
    """Build the name of other weights on the same backend.

    Args:
        name: The model name whose backend and options to use.
        model_path: The directory or Hub name of the other weights.

    Returns:
        A name for `load_model`.
    """
    if uses_transformers_backend(name):
        return str(model_path)
    _, separator, query = name.partition("?")
    return f"{VLLM_PREFIX}{model_path}{separator}{query}"


def load_model(
    name: str | Path | LanguageModel, dtype: DTypeLike = None, revision: str | None = None
) -> LanguageModel:
    """Create a language model on the backend that its name selects. The weights load on first use.

    Args:
        name: `NAME` for transformers, `vllm:NAME?option=value` for vLLM, or
            `http://host/v1?option=value#MODEL` for an OpenAI-compatible server. `NAME` is a Hub model, a
            model directory, a LoRA adapter or a run directory. A `LanguageModel` is returned unchanged.
        dtype: The dtype of the weights. "auto" and None select the default of the device. A server
            ignores it.
        revision: The branch, tag or commit of a Hub model. A server ignores it.

    Returns:
        The language model.

    Raises:
        InputError: If the model does not exist, its backend is unavailable, or an option is invalid.
    """
    if not isinstance(name, str | Path):
        return name
    if uses_transformers_backend(name):
        return TransformersModel(name, dtype, revision=revision, cache_tokens=None)
    if is_url(name):
        return _load_served_model(str(name))
    options = {"dtype": dtype, "revision": revision, **parse_model_options(str(name))}
    model = VllmModel(get_model_path(str(name)), **options)
    # The name identifies the engine, so that a judge and a writer with the same options share it.
    model.name = replace_model_path(str(name), model.checkpoint.name)
    return model


def _load_served_model(url: str) -> LanguageModel:
    # The openai package is slow to import.
    from reward.models.backends.openai_model import OpenAICompatibleModel

    url_parts = validate_url(url)
    options = _parse_options(url_parts.query)
    supported_options = [name for name in signature(OpenAICompatibleModel).parameters if name != "url"]
    for option in options:
        if option not in supported_options:
            raise InputError(
                f"A server's URL takes only these options: {', '.join(supported_options)}; got {option!r}."
            )
    return OpenAICompatibleModel(url_parts._replace(query="").geturl(), **options)


def _parse_options(query: str) -> dict[str, Any]:
    """Parse a query string into keyword arguments. The values are YAML, so `2` and `true` are typed."""
    options = {}
    for name, text in parse_qsl(query, keep_blank_values=True):
        if not text:
            raise InputError(f"The model option {name!r} has no value. Write it as {name}=VALUE.")
        try:
            options[name] = yaml.safe_load(text)
        except yaml.YAMLError:
            raise InputError(f"The model option {name!r} must have a YAML value, got {text!r}.") from None
    return options
