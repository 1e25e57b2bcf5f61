"""The DPO trainer, and the tokenization of its preference pairs."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from trl import DPOConfig, DPOTrainer

from alignment.run.counters import RunCounter
from alignment.training.loss_mask import Collator, LossMaskCollator, build_loss_mask
from alignment.training.rows import PreferencePair, TokenizedPair
from alignment.training.trl_compat import PretokenizedMixin
from reward.chat import Chat
from reward.counters import Counters
from reward.errors import InputError
from reward.models.protocol import Generation
from reward.models.template import ChatTemplate
from reward.tool_use import format_completion

# The counters that explain why no pair is left.
PAIR_LOSS_COUNTERS = (
    RunCounter.CHECKLISTS_FAILED,
    RunCounter.PROFILES_FAILED,
    RunCounter.PROMPTS_TOO_LONG,
    RunCounter.FEW_SHOT_EXAMPLES_TOO_LONG,
    RunCounter.REWRITES_TOO_LONG,
    RunCounter.COMPLETIONS_UNFINISHED,
    RunCounter.JUDGMENTS_FAILED,
    RunCounter.PAIRS_DROPPED,
    RunCounter.PAIRS_TOO_LONG,
)


class PretokenizedDPOTrainer(PretokenizedMixin, DPOTrainer):
    """TRL's `DPOTrainer`, for a dataset of `TokenizedPair` rows.

    Args:
        model: The policy, or its name.
        args: The trainer's options. Not modified.
        **kwargs: The other arguments of `DPOTrainer`.
    """

    def __init__(self, model: Any, *, args: DPOConfig, **kwargs: Any) -> None:
        args = copy(args)
        args.remove_unused_columns = False  # The loss masks are not arguments of the model.
        super().__init__(model, args=args, **kwargs)

    @property
    def data_collator(self) -> Collator:
        """TRL's collator, extended with the loss masks. TRL uses it before its constructor returns."""
        return self._masking_collator

    @data_collator.setter
    def data_collator(self, collator: Collator) -> None:
        self._masking_collator = LossMaskCollator(collator)


def tokenize_pairs(
    pairs: Sequence[PreferencePair], template: ChatTemplate, max_length: int | None, counters: Counters
) -> list[TokenizedPair]:
    """Tokenize pairs as they were tokenized for sampling, and drop those that are too long.

    TRL's dataset preparation would parse special tokens in users' text, append the end-of-turn token to
    truncated completions, and drop or truncate long pairs without counting them.

    Args:
        pairs: The preference pairs.
        template: The policy's chat template.
        max_length: The maximum number of tokens in a prompt and its longer completion. None for no limit.
        counters: Receives the number of dropped pairs.

    Returns:
        One row for each pair within `max_length`. If a completion has a tool result, all have loss masks.

    Raises:
        InputError: If no pair is left.
    """
    prompts = template.encode_prompts([pair["prompt"] for pair in pairs])
    has_tool_results = any(
        message["role"] == "tool" for pair in pairs for message in (*pair["chosen"], *pair["rejected"])
    )
    rows = []
    for pair, prompt_ids in zip(pairs, prompts, strict=True):
        chosen_ids, chosen_mask = _encode_side(
            template, pair["chosen"], pair["chosen_finished"], pair.get("chosen_token_ids")
        )
        rejected_ids, rejected_mask = _encode_side(
            template, pair["rejected"], pair["rejected_finished"], pair.get("rejected_token_ids")
        )
        token_count = len(prompt_ids) + max(len(chosen_ids), len(rejected_ids))
        if max_length is not None and token_count > max_length:
            continue
        row = TokenizedPair(prompt_ids=prompt_ids, chosen_ids=chosen_ids, rejected_ids=rejected_ids)
        if has_tool_results:
            row["chosen_mask"] = chosen_mask
            row["rejected_mask"] = rejected_mask
        rows.append(row)
    counters.add(RunCounter.PAIRS_TOO_LONG, len(pairs) - len(rows))

    if not rows:
        causes = {label: total for label, total in counters.to_dict(PAIR_LOSS_COUNTERS).items() if total}
        raise InputError(
            f"No pairs are left to train on: {causes}. Raise the limits named there, or lower --min_margin."
        )
    return rows


def _encode_side(
    template: ChatTemplate, messages: Chat, finished: bool, token_ids: list[int] | None
) -> tuple[list[int], list[int]]:
    """Return a completion's tokens and their loss mask."""
    if token_ids is not None:  # The policy generated every sampled token, even an invented tool result.
        return list(token_ids), [1] * len(token_ids)
    token_ids = template.encode_completion(Generation(format_completion(messages), finished))
    return token_ids, build_loss_mask(messages, token_ids, template)
