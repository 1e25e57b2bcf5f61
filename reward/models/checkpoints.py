"""Locating a checkpoint, and loading it for inference."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from reward.errors import InputError
from reward.hashing import compute_hash
from reward.models.adapters import load_adapter
from reward.models.device import DTypeLike, free_memory, get_default_device, get_kernel_kwargs, resolve_dtype
from reward.models.token_counter import count_input_tokens
from reward.models.transformers_compat import disable_zero3_init, download_optional_file
from reward.storage.artifacts import MODEL_DIRECTORY, RUN_FILE, resolve_model_directory
from reward.storage.atomic_io import read_json

ADAPTER_CONFIG_NAME = "adapter_config.json"
ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
# The files that `Checkpoint.identity` hashes.
IDENTITY_FILE_EXTENSIONS = (".safetensors", ".bin", ".jinja")
IDENTITY_FILE_NAME_ENDINGS = ("config.json", "tokenizer.json")


def find_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """Locate a file of a model, and download it if the model is on the Hub.

    Args:
        name: A model directory, or the name of a model on the Hub.
        filename: The path of the file within the model.
        revision: The branch, tag or commit of a Hub model.

    Returns:
        The local path, or None if the model exists but the file does not.

    Raises:
        InputError: If `name` is neither a directory nor an accessible Hub model.
    """
    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.exists() else None
    if Path(name).name == MODEL_DIRECTORY and (Path(name).parent / RUN_FILE).exists():
        raise InputError(
            f"The run {Path(name).parent} has no model: its command trains none, or did not finish. "
            "Run an unfinished command again to resume it."
        )
    try:
        return download_optional_file(name, filename, revision)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name} is not a directory, and the Hub did not serve it. Check the model name; for a gated "
            f"model, accept its terms and run `hf auth login`. ({str(error).splitlines()[0]})"
        ) from None


class Checkpoint:
    """The files of a model, with the dtype and device to load it in. The constructor loads no weights.

    Args:
        name: A Hub model, a model directory, a LoRA adapter or a run directory.
        dtype: The dtype of the weights. "auto" and None select the default of the device.
        device: The device to load onto. None selects the default device.
        revision: The branch, tag or commit of a Hub model.
        trust_remote_code: Whether to run modeling code from the model's repository.

    Attributes:
        base: The checkpoint of an adapter's base model. None for a full model.
        fingerprint: A hash for cache keys. It changes with the files, the dtype and the device type.

    Raises:
        InputError: If `name` is not a model or `dtype` is unknown.
    """

    def __init__(
        self,
        name: str | Path,
        dtype: DTypeLike = None,
        device: str | torch.device | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.name = resolve_model_directory(name)
        self.revision = revision
        self.device = torch.device(device) if device else get_default_device()
        self.dtype = resolve_dtype(dtype, self.device)
        self._hub_kwargs = {"revision": revision, "trust_remote_code": trust_remote_code}

        self.base: Checkpoint | None = None
        adapter_config_path = find_file(self.name, ADAPTER_CONFIG_NAME, revision)
        if adapter_config_path:
            adapter_config = read_json(adapter_config_path)
            base_name = adapter_config["base_model_name_or_path"]
            base_revision = adapter_config.get("revision")
            self.base = Checkpoint(base_name, self.dtype, self.device, base_revision, trust_remote_code)

        config_path = adapter_config_path or find_file(self.name, "config.json", revision)
        if config_path is None:
            raise InputError(
                f"{self.name} is not a model: it has no config.json or {ADAPTER_CONFIG_NAME}. "
                "Check the name: it must be a Hub model, or a model, LoRA adapter or run directory."
            )
        self._directory = config_path.parent
        self.fingerprint: str = self._compute_fingerprint()

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The model's configuration. For an adapter, that of its base model."""
        if self.base:
            return self.base.config
        try:
            return AutoConfig.from_pretrained(self.name, **self._hub_kwargs)
        except ValueError as error:
            raise InputError(f"{self.name} cannot be loaded: {str(error).splitlines()[0]}") from None

    @property
    def generative_class(self) -> type[PreTrainedModel]:
        """The class that samples from, judges with and trains this model.

        It is the checkpoint's own architecture, which TRL trains. For a multimodal model such as Qwen3.5,
        `AutoModelForCausalLM` selects another class, whose parameter names no adapter of TRL's matches.
        """
        for architecture in self.config.architectures or ():
            model_class = getattr(transformers, architecture, None)
            if model_class and model_class.can_generate() and not self.config.is_encoder_decoder:
                return model_class
        return AutoModelForCausalLM

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's tokenizer. For an adapter that has none, that of its base model."""
        if self.base and not find_file(self.name, "tokenizer_config.json", self.revision):
            return self.base.tokenizer
        return AutoTokenizer.from_pretrained(self.name, **self._hub_kwargs)

    @cached_property
    def identity(self) -> str:
        """The commit of a Hub model, or a hash of the contents of a directory's model files.

        Unlike `fingerprint`, it is the same for a copy of the directory, and on every device.
        """
        if not Path(self.name).is_dir():
            return self._directory.name
        file_hashes = {}
        for path in self._directory.iterdir():
            if path.suffix in IDENTITY_FILE_EXTENSIONS or path.name.endswith(IDENTITY_FILE_NAME_ENDINGS):
                with path.open("rb") as file:
                    file_hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
        return compute_hash(file_hashes, self.base.identity if self.base else None)

    @cached_property
    def adapter_output_sizes(self) -> dict[str, int]:
        """The output size of each non-LoRA tensor of an adapter, such as a score head, by parameter name."""
        if self.base is None:
            return {}
        weights_path = find_file(self.name, ADAPTER_WEIGHTS_NAME, self.revision)
        if weights_path is None:
            return {}
        output_sizes = {}
        with safe_open(weights_path, "pt") as file:
            for tensor_name in file.keys():  # noqa: SIM118
                if "lora_" not in tensor_name:
                    parameter_name = tensor_name.removeprefix("base_model.model.")
                    output_sizes[parameter_name] = file.get_slice(tensor_name).get_shape()[0]
        return output_sizes

    def load(
        self,
        model_class: type[PreTrainedModel],
        allowed_missing_prefixes: tuple[str, ...] = (),
        **model_kwargs: Any,
    ) -> PreTrainedModel:
        """Load the model for inference.

        Args:
            model_class: A class with `from_pretrained`, such as `AutoModelForCausalLM`.
            allowed_missing_prefixes: Name prefixes of the weights that the checkpoint is allowed to lack.
            model_kwargs: Passed to `from_pretrained`.

        Returns:
            The model, in evaluation mode and with frozen weights.

        Raises:
            InputError: If the checkpoint lacks any other weight of `model_class`.
        """
        warning_context = _suppress_transformers_warnings() if allowed_missing_prefixes else nullcontext()
        # Loading may initialize layers, which must not advance a trainer's random number generator.
        with disable_zero3_init(), torch.random.fork_rng(devices=[]), warning_context:
            if self.base:
                base_model = self.base.load(
                    model_class, (*allowed_missing_prefixes, *self.adapter_output_sizes), **model_kwargs
                )
                # The adapter is not merged: in bfloat16, its small updates would be lost to rounding.
                return load_adapter(base_model, self).get_base_model().eval()
            model, loading_info = model_class.from_pretrained(
                self.name,
                dtype=self.dtype,
                device_map=self.device,
                output_loading_info=True,
                **get_kernel_kwargs(),
                **self._hub_kwargs,
                **model_kwargs,
            )
        missing_keys = sorted(
            key for key in loading_info["missing_keys"] if not key.startswith(allowed_missing_prefixes)
        )
        if missing_keys:
            raise InputError(
                f"{self.name} is the wrong kind of model: it has no weights for {missing_keys[0]}. "
                f"Use a checkpoint of {type(model).__name__}."
            )
        count_input_tokens(model)
        return model.eval().requires_grad_(False)

    def _compute_fingerprint(self) -> str:
        # The Hub cache names a snapshot's directory after its commit.
        version = list_file_versions(self._directory) if Path(self.name).is_dir() else self._directory.name
        base_fingerprint = self.base.fingerprint if self.base else None
        return compute_hash(version, base_fingerprint, str(self.dtype), self.device.type)


class LazyWeights:
    """Mixin for a class whose `model` is a cached property: the weights can be freed, and are not pickled."""

    _transient_attributes: ClassVar[tuple[str, ...]] = ("model",)

    def release(self) -> None:
        """Free the weights until they are next needed."""
        if "model" in vars(self):
            del vars(self)["model"]
            free_memory()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in self._transient_attributes}


def list_file_versions(model_path: Path) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of a file, or of each file in a directory."""
    versions = []
    for path in [model_path] if model_path.is_file() else sorted(model_path.iterdir()):
        if path.is_file():
            status = path.stat()
            versions.append((path.name, status.st_size, status.st_mtime_ns))
    return versions


@contextmanager
def _suppress_transformers_warnings() -> Iterator[None]:
    """transformers warns of a missing head, even if it is never used or an adapter provides it."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
