"""A trained fusion: an ensemble of one head per seed. Its files contain no user text."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from reward.errors import InputError, format_validation_error
from reward.fusion.features import FeatureBatch
from reward.fusion.head import FusionHead
from reward.fusion.personal import PersonalHead
from reward.fusion.serialization import (
    CONFIG_NAME,
    FORMAT_VERSION,
    WEIGHTS_NAME,
    FusionMetadata,
    deserialize_head_config,
    load_stored_tensors,
    serialize_state_dict,
)
from reward.hashing import compute_hash
from reward.models.checkpoints import find_file
from reward.saving.layout import find_reward_directory
from reward.storage.artifacts import check_format, resolve_model_directory
from reward.storage.atomic_io import write_json


@dataclass(frozen=True)
class UserFeatures:
    """The personal heads' inputs for a batch.

    Attributes:
        embeddings: User embeddings of shape `(batch, seeds, embedding_size)`.
        checklist_rewards: Centered checklist rewards of shape `(batch,)`.
    """

    embeddings: Tensor
    checklist_rewards: Tensor


@dataclass(frozen=True)
class FusionModel:
    """An ensemble of heads, whose logits are averaged.

    Attributes:
        metadata: The contents of fusion.json.
        heads: One general head per seed.
        personal_heads: One personal head per seed, or none.
    """

    metadata: FusionMetadata
    heads: Sequence[FusionHead]
    personal_heads: Sequence[PersonalHead] = ()

    @property
    def fingerprint(self) -> str:
        """A hash of the metadata and the weights."""
        return compute_hash(self.metadata, hashlib.sha256(self._serialize_weights()).hexdigest())

    def compute_user_embeddings(self, history_batch: FeatureBatch) -> Tensor:
        """Compute one user's embedding for each seed.

        Args:
            history_batch: The features of the user's preferences, with chosen and rejected rows alternating.

        Returns:
            A tensor of shape `(seeds, embedding_size)`.
        """
        embeddings = []
        for head, personal_head in zip(self.heads, self.personal_heads, strict=True):
            features = head(history_batch).concatenate_features()
            margins = features[::2] - features[1::2]
            embeddings.append(personal_head.compute_user_embedding(margins[None]))
        return torch.cat(embeddings)

    def compute_coalition_rewards(
        self, batch: FeatureBatch, coalitions: np.ndarray, user_features: UserFeatures | None = None
    ) -> np.ndarray:
        """Compute each row's probability of being preferred to the training mean, under each coalition.

        Args:
            batch: The experts' features.
            coalitions: Boolean masks of shape `(coalitions, players)`. The players are the experts, then
                the user if the fusion is personal and `user_features` is passed.
            user_features: The inputs of the personal heads. Without them, the rewards are general.

        Returns:
            Rewards from 0 to 1, of shape `(batch, coalitions)`.
        """
        rewards = [self._compute_rewards(batch, coalition, user_features) for coalition in coalitions]
        return np.stack(rewards, axis=1)

    def save(self, directory: Path) -> None:
        """Write fusion.json and fusion.safetensors to `directory`."""
        write_json(directory / CONFIG_NAME, self.metadata.to_dict())
        (directory / WEIGHTS_NAME).write_bytes(self._serialize_weights())

    @classmethod
    def load(cls, path: str | Path) -> FusionModel:
        """Load a saved fusion, frozen and in evaluation mode.

        Args:
            path: The output directory of `train-fusion`, its `model/` directory, or a Hub name.

        Returns:
            The fusion, on the CPU.

        Raises:
            InputError: If the files are missing, are damaged, or have an unsupported format.
        """
        if find_reward_directory(path):
            raise InputError(
                f"{path} has a saved reward, with its settings. Load it with `reward.load_reward`."
            )
        model_path = resolve_model_directory(path)
        config_path = find_file(model_path, CONFIG_NAME)
        weights_path = find_file(model_path, WEIGHTS_NAME)
        if config_path is None or weights_path is None:
            raise InputError(
                f"{model_path} is not a fusion: it has no {CONFIG_NAME} and {WEIGHTS_NAME}. "
                "Run train-fusion first."
            )
        try:
            model = cls._from_metadata(FusionMetadata(**check_format(config_path, FORMAT_VERSION)))
            module = model._build_module().eval().requires_grad_(False)
            load_stored_tensors(module, load_file(weights_path))
        except ValidationError as error:
            cause = format_validation_error(error)
        except (SafetensorError, RuntimeError, TypeError) as error:
            cause = str(error).splitlines()[0]
        else:
            return model
        raise InputError(f"{model_path} is damaged: {cause}. Restore its files, or run train-fusion again.")

    @classmethod
    def _from_metadata(cls, metadata: FusionMetadata) -> FusionModel:
        """Build untrained heads, leaving the global random state unchanged."""
        head_config = deserialize_head_config(metadata.head)
        input_sizes = [expert.width for expert in metadata.experts]
        with torch.random.fork_rng(devices=[]):
            heads = [head_config.build_head(input_sizes) for _ in metadata.seeds]
        personal_heads = [PersonalHead(head.fused_size) for head in heads] if metadata.personal else []
        return cls(metadata, heads, personal_heads)

    def _compute_rewards(
        self, batch: FeatureBatch, coalition: np.ndarray, user_features: UserFeatures | None
    ) -> np.ndarray:
        expert_mask = torch.from_numpy(coalition[: len(self.metadata.experts)]).float()[None]
        seed_logits = []
        for seed_index, head in enumerate(self.heads):
            output = head(batch, expert_mask)
            # With every expert masked, any row gives the logit of the training mean.
            baseline_logit = head(batch.select_rows(slice(1)), torch.zeros_like(expert_mask)).logits
            logits = output.logits - baseline_logit
            if self.personal_heads and user_features is not None and coalition[-1]:
                logit_offsets = self.personal_heads[seed_index](
                    output.concatenate_features()[:, None],
                    user_features.embeddings[:, seed_index],
                    user_features.checklist_rewards[:, None],
                )
                logits += logit_offsets[:, 0]
            seed_logits.append(logits)
        return torch.stack(seed_logits).mean(0).double().sigmoid().numpy()

    def _serialize_weights(self) -> bytes:
        return save(serialize_state_dict(self._build_module()))

    def _build_module(self) -> nn.Module:
        """Return one module that contains every head, for its state dict."""
        return nn.ModuleDict(
            {"heads": nn.ModuleList(self.heads), "personal_heads": nn.ModuleList(self.personal_heads)}
        )
