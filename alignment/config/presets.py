"""Default option values, from the presets and from the device."""

from pathlib import Path
from typing import Any

import torch
import yaml

from reward.models.device import get_default_device, get_default_dtype, get_gpu_memory

PRESET_DIRECTORY = Path(__file__).parents[1] / "presets"
MIN_GPU_PRESET_BYTES = 38 * 2**30  # LoRA training of an 8B model in bfloat16, on a 40 GB GPU.
# Below this, three 8B experts and an 8B writer do not fit together, and `SMALL_GPU_KEY` applies.
MIN_LARGE_GPU_BYTES = 70 * 10**9
SMALL_GPU_KEY = "small_gpu"
# These commands score what they are given, so by default they fit nothing first.
CHECKLIST_REWARD_COMMANDS = ("score", "serve")


def list_presets() -> list[str]:
    """Return the names of the packaged presets."""
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml"))


def get_default_preset() -> str:
    """Return "gpu" if the default device has enough memory for that preset, and "cpu" otherwise."""
    gpu_bytes = get_gpu_memory(get_default_device()) or 0
    return "gpu" if gpu_bytes >= MIN_GPU_PRESET_BYTES else "cpu"


def load_command_defaults(command: str, preset: str, gpu_bytes: int | None = None) -> dict[str, Any]:
    """Load the defaults that a preset gives a command.

    Args:
        command: The command name.
        preset: The preset name. Its `all` section and the sections that name `command` apply, in file order.
        gpu_bytes: The GPU's memory. If it is small, the sections under `SMALL_GPU_KEY` apply last.

    Returns:
        Values by option name. They can include options that the command does not have.
    """
    defaults: dict[str, Any] = {"output_dir": f"runs/{command}"}
    if command in CHECKLIST_REWARD_COMMANDS:
        defaults["reward"] = ["checklist"]
    sections = yaml.safe_load((PRESET_DIRECTORY / f"{preset}.yaml").read_bytes())
    small_gpu_sections = sections.pop(SMALL_GPU_KEY, {})
    if gpu_bytes is None or gpu_bytes >= MIN_LARGE_GPU_BYTES:
        small_gpu_sections = {}
    for title, section in [*sections.items(), *small_gpu_sections.items()]:
        if title == "all" or command in title.split():
            defaults.update(section)
    return defaults


def get_device_defaults() -> dict[str, bool | None]:
    """Return the values of TRL's device and precision options for the default device."""
    device = get_default_device()
    dtype = get_default_dtype(device)
    return {
        "use_cpu": device.type == "cpu",
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "dtype": None,
        "dataloader_pin_memory": device.type == "cuda",
    }
