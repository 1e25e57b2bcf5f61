"""The start of a `dpo` or `grpo` run, which may update a previous run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trl import ModelConfig

from alignment.config.parser import CommandConfig
from alignment.data.forgotten import remove_forgotten_users
from alignment.data.loading import load_training_inputs
from alignment.evaluation.gates import GateThresholds, check_held_out_size
from alignment.evaluation.lineage import list_lineage
from alignment.report.console import print_text
from alignment.run.context import RunContext
from alignment.run.distributed import is_main_process
from alignment.scoring.scorer import Scorer
from alignment.storage.run_links import link_runs, list_linked_runs
from alignment.update.cache_import import import_cache
from alignment.update.lineage import create_initial_lineage
from alignment.update.lineage_deletion import format_forget_command
from alignment.update.plan import UpdatePlan, plan_update
from reward.models.loading import replace_model_path
from reward.storage.forgotten_users import ForgottenUsers


class TrainingContext(RunContext):
    """The state of a training run. Creating it loads the data, without forgotten users, and starts the run.

    Args:
        config: The `data`, `update`, `reward`, `held_out`, `gates` and `model` options.
        prompts_path: The value of `--prompts`.

    Attributes:
        update: The plan of the update, or None without `--previous_run`.
        lineage: The value of `lineage` in `results.json`.
        model_args: The model options, with the weights that training starts from.
        thresholds: The release gates.

    Raises:
        InputError: If the data, the previous run or the output directory is invalid, or a gate cannot pass.
    """

    def __init__(self, config: CommandConfig[Any], prompts_path: str | None) -> None:
        options = config.options
        self._reward_args = options.reward
        self.model_args: ModelConfig = options.model
        self.update: UpdatePlan | None = None
        if options.update.previous_run:
            self.update = plan_update(config, prompts_path)
            self.lineage = self.update.lineage
            forgotten_users = self.update.forgotten_users
            inputs = self.update.inputs
        else:
            earlier_runs = list_lineage(options.model.model_name_or_path)
            forgotten_users = ForgottenUsers.load(Path(config.resolved["output_dir"]), *earlier_runs)
            self.lineage = create_initial_lineage(len(forgotten_users))
            inputs = load_training_inputs(options.data, prompts_path, options.held_out)
            remove_forgotten_users(inputs, forgotten_users)
        self.thresholds = GateThresholds.from_arguments(options.gates, rejects_worse=self.update is not None)
        check_held_out_size(self.thresholds, inputs.held_out)

        super().__init__(config, inputs)
        if is_main_process():
            forgotten_users.save(self.output.path)
        if self.update is not None:
            self._start_update(self.update)

    def build_scorer(self) -> Scorer:
        """Build the training reward. In an update, the merged feedback replaces that of a saved reward."""
        return Scorer.from_arguments(
            self._reward_args,
            self.inputs.feedback,
            self.resources,
            population=None if self.update is None else self.update.population,
            replace_saved_history=self.update is not None,
        )

    def _start_update(self, update: UpdatePlan) -> None:
        if is_main_process():
            self._link_to_lineage(update.previous_run)
        assert self.cache.directory is not None
        import_cache(update.previous_cache, self.cache.directory, update.has_clean_cache)
        model_name = self.model_args.model_name_or_path
        if update.lineage["started_from"] == "previous":
            model_name = replace_model_path(model_name, update.baseline_model)
            self.model_args = replace(self.model_args, model_name_or_path=model_name, model_revision=None)
        print_text(f"Training starts from {model_name}: {update.start_reason}.")
        if not update.has_clean_cache:
            print_text(
                f"{update.previous_run} still has the data of a forgotten user. "
                f"Run `{format_forget_command(update.previous_run)}`."
            )

    def _link_to_lineage(self, previous_run: Path) -> None:
        """Link to every run, not only the previous one, so that any of them can be deleted later."""
        for run in {previous_run, *list_linked_runs(previous_run)} - {self.output.path.resolve()}:
            try:
                link_runs(self.output.path, run)
            except OSError as error:
                print_text(
                    f"Warning: this run could not be recorded in {run} ({error.strerror}). "
                    "`forget` must be run on each of the two."
                )
