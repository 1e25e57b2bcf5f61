"""Keeps a learning-rate warmup from consuming a whole run."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class SingleStepWarmupCallback(TrainerCallback):
    """Gives a run of one step its full learning rate. A warmup starts at 0, so no weight would change."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Replace the learning rate that the scheduler has set for the first step."""
        if state.max_steps == 1:
            for group in kwargs["optimizer"].param_groups:
                group["lr"] = group.get("initial_lr", args.learning_rate)
