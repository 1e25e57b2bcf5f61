"""Loading the experts that a saved fusion was trained on."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from reward.errors import InputError
from reward.fusion.expert import Expert
from reward.fusion.serialization import ExpertMetadata
from reward.models.device import DTypeLike, get_default_dtype


def load_experts(
    expert_metadata: Sequence[ExpertMetadata],
    devices: Sequence[str] | None,
    dtypes: Sequence[DTypeLike],
    locations: Mapping[str, str],
    trust_remote_code: bool,
) -> list[Expert]:
    """Create each expert at the revision used in training. No weights are loaded.

    Args:
        expert_metadata: The experts in `fusion.json`.
        devices: One device per expert, or None for the default device.
        dtypes: Each expert's dtype, or None for the device's default.
        locations: The new path of each expert that has moved, by its saved name.
        trust_remote_code: Whether an expert may run custom modeling code.

    Returns:
        The experts, in the order of `expert_metadata`.

    Raises:
        InputError: If `devices` does not have one entry per expert, or an expert has another revision.
    """
    if devices is not None and (isinstance(devices, str) or len(devices) != len(expert_metadata)):
        names = ", ".join(metadata.name for metadata in expert_metadata)
        raise InputError(f"`devices` must list one device for each expert ({names}), got {devices!r}.")

    experts = []
    for index, metadata in enumerate(expert_metadata):
        path = locations.get(metadata.name, metadata.name)
        device = None if devices is None else devices[index]
        revision = None if Path(path).is_dir() else metadata.revision
        expert = Expert(path, dtypes[index], device, revision, metadata.max_tokens, trust_remote_code)
        if expert.checkpoint.identity != metadata.revision:
            raise InputError(
                f"Expert {path} has revision {expert.checkpoint.identity}, not the revision that this fusion "
                f"was trained on ({metadata.revision}), so its hidden states do not match the head. "
                "Restore that revision, or run train-fusion again."
            )
        experts.append(expert)
    return experts


def get_explicit_dtype(expert: Expert) -> str | None:
    """Return the name of an expert's dtype, or None if it is the default of the expert's device."""
    checkpoint = expert.checkpoint
    if checkpoint.dtype == get_default_dtype(checkpoint.device):
        return None
    return str(checkpoint.dtype).removeprefix("torch.")
