"""Every override and use of a private TRL API.

Each mixin goes before the TRL trainer in a list of base classes, and says why no public option replaces it.
tests/alignment/training/test_trl_compat.py fails when one of these APIs changes.
"""

from functools import cached_property
from itertools import chain
from typing import Any

from accelerate import Accelerator
from datasets import Dataset
from torch import Tensor, nn

from reward.chat import Chat
from reward.models.completion_decoder import CompletionDecoder
from reward.models.message_formats import has_tool_use
from reward.models.template import ChatTemplate
from reward.reasoning import REASONING_START_TAG

GUIDED_IDS_COLUMN = "guided_ids"


class PretokenizedMixin:
    """Makes `DPOTrainer` use rows of token IDs unchanged.

    `DPOConfig` has no equivalent of `SFTConfig`'s `skip_prepare_dataset`.
    """

    def _prepare_dataset(self, dataset: Dataset, *args: object, **kwargs: object) -> Dataset:
        return dataset


class ChatTemplateMixin:
    """Makes GRPO and RLOO tokenize prompts and decode completions as sampling and evaluation do.

    TRL renders no tools of a row and no system message that a template rejects, prints the current date,
    and passes unfinished reasoning to the rewards as the answer. Its own tool loop, text prompts and images
    are left to it.
    """

    processing_class: Any
    chat_template_kwargs: dict[str, object]

    @cached_property
    def _template(self) -> ChatTemplate:
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        return ChatTemplate(tokenizer, tokenizer.name_or_path, self.chat_template_kwargs)

    @cached_property
    def _decoder(self) -> CompletionDecoder:
        return CompletionDecoder(self._template)

    def _are_text_chats(self, prompts: list[Any]) -> bool:
        if getattr(self, "tools", None) or isinstance(prompts[0], str):
            return False
        return all(isinstance(message["content"], str) for message in chain.from_iterable(prompts))

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], object]:
        if not self._are_text_chats(prompts):
            return super()._tokenize_prompts(prompts)  # type: ignore[misc]
        return self._template.encode_prompts(prompts), None

    def _calculate_rewards(
        self, inputs: object, prompts: list[Any], completions: list[Any], completion_ids: list[list[int]]
    ) -> Tensor:
        if self._are_text_chats(prompts):
            completions = list(
                map(self._decode_completion, prompts, completions, completion_ids, strict=True)
            )
        return super()._calculate_rewards(inputs, prompts, completions, completion_ids)  # type: ignore[misc]

    def _decode_completion(self, prompt: Chat, trl_completion: Chat, token_ids: list[int]) -> Chat:
        # Reasoning that is visibly delimited stays, for rewards that score its format. Ours remove it.
        content = trl_completion[0]["content"]
        if content.lstrip().startswith(REASONING_START_TAG) and not has_tool_use(prompt):
            return trl_completion
        return [{"role": "assistant", "content": self._decoder.decode(token_ids, prompt)}]


class GuidedCompletionsMixin:
    """Takes the first completions of each group from its row's `guided_ids` column, and samples the rest.

    They are scored and trained on as if the policy had sampled them, because the policy can be rewarded only
    for completions that are in the group. TRL's public `rollout_func` is no substitute: it exists only for
    GRPO, does not receive a row's columns, and replaces TRL's generation instead of extending it.
    """

    num_generations: int
    accelerator: Accelerator
    _guided_ids_by_index: dict[int, list[int]]

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Tensor]:
        # A group can span several ranks, so the index within a group depends on the rank's offset.
        rank_offset = self.accelerator.process_index * len(inputs)
        self._guided_ids_by_index = {}
        rows = []
        for index, input_row in enumerate(inputs):
            row = dict(input_row)
            guided_ids = row.pop(GUIDED_IDS_COLUMN, ())
            index_in_group = (rank_offset + index) % self.num_generations
            if index_in_group < len(guided_ids):
                self._guided_ids_by_index[index] = guided_ids[index_in_group]
            rows.append(row)
        return super()._generate_and_score_completions(rows)  # type: ignore[misc]

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: list[Any] | None, num_generations: int
    ) -> object:
        # TRL's tool loop calls this again, for later turns of some of the rows.
        guided_ids_by_index = vars(self).pop("_guided_ids_by_index", None)
        if not guided_ids_by_index:
            return super()._generate_single_turn(prompt_ids, images, num_generations)  # type: ignore[misc]

        # Generation has collective calls, so a rank whose rows are all guided still samples one.
        indices = [index for index in range(len(prompt_ids)) if index not in guided_ids_by_index] or [0]
        sampled_prompt_ids = [prompt_ids[index] for index in indices]
        sampled_images = images and [images[index] for index in indices]
        output = super()._generate_single_turn(sampled_prompt_ids, sampled_images, 1)  # type: ignore[misc]

        # `GRPOTrainer` returns a tuple that starts with the completion IDs. `RLOOTrainer` returns only those.
        sampled_ids = output[0] if isinstance(output, tuple) else output
        ids_by_index = dict(zip(indices, sampled_ids, strict=True)) | guided_ids_by_index
        completion_ids = [ids_by_index[index] for index in range(len(prompt_ids))]
        return (completion_ids, *output[1:]) if isinstance(output, tuple) else completion_ids


class GroupSpreadMixin:
    """Logs `group_spread`, the mean standard deviation of the reward within a group.

    This variation is what the policy learns from. TRL's public `log_metric` is no substitute: it is for
    reward functions, which may receive only part of a group.
    """

    num_generations: int
    num_generations_eval: int
    model: nn.Module
    _metrics: dict[str, dict[str, list[float]]]

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        rewards = super()._calculate_rewards(*args, **kwargs)  # type: ignore[misc]
        mode = "train" if self.model.training else "eval"
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        self._metrics[mode]["group_spread"].append(compute_group_spread(rewards, group_size))
        return rewards


def expose_text_backbone(model: nn.Module) -> None:
    """Give Llama 4 the `base_model` that TRL's fused loss calls, which its multimodal class lacks.

    Args:
        model: A trainer's policy or reference model, in any wrapper. Other families are unchanged.
    """
    modules: list[Any] = list(model.modules())
    for module in modules:
        wraps_causal_model = hasattr(getattr(module, "language_model", None), "lm_head")
        if wraps_causal_model and module.base_model is module:
            # A registered submodule would be saved twice.
            vars(module)[module.base_model_prefix] = module.language_model.model


def compute_group_spread(rewards: Tensor, group_size: int) -> float:
    """Compute the mean over groups of the population standard deviation of their rewards.

    Args:
        rewards: The rewards of consecutive groups. NaN marks a failed judgment, and is ignored.
        group_size: The number of completions in a group.

    Returns:
        The mean standard deviation, or 0 if every judgment failed.
    """
    groups = rewards.view(-1, group_size)
    deviations = groups - groups.nanmean(1, keepdim=True)
    standard_deviations = deviations.square().nanmean(1).sqrt()
    return standard_deviations.nanmean().nan_to_num().item()
