"""The setup and the final report that every command shares."""

from collections.abc import Mapping, Sequence
from typing import Any

from alignment.config.parser import CommandConfig
from alignment.data.loading import CommandData
from alignment.report.charts import Chart
from alignment.report.console import print_table, print_text
from alignment.report.pages import render_private_page, render_summary_page
from alignment.report.tables import Table, build_counts_table
from alignment.report.traces import UserTrace
from alignment.run.distributed import is_main_process
from alignment.run.resources import RunResources
from alignment.run.runtime import configure_process
from alignment.run.usage import TOTAL_KEY, USAGE_KEY, Usage, UsageMeter
from alignment.storage.output_directory import PRIVATE_REPORT_FILE, REPORT_FILE, RESULTS_FILE, OutputDirectory
from alignment.tracking.session import start_tracking
from reward.storage.atomic_io import DamagedFileError, read_json

# The options that name models, and their labels on the console, in the report and in `results.json`.
MODEL_OPTION_LABELS = {
    "model_name_or_path": "model",
    "reward": "reward",
    "judge": "judge",
    "writer": "writer",
    "teacher": "teacher",
    "experts": "experts",
}


def describe_setup(values: Mapping[str, Any], unused_options: Sequence[str] = ()) -> dict[str, str]:
    """Return the preset and the model names of a run, by label.

    Args:
        values: The resolved option values.
        unused_options: Model options to omit, because the run does not load those models.
    """
    setup = {"preset": values["preset"]}
    for option, label in MODEL_OPTION_LABELS.items():
        value = values.get(option)
        if value and option not in unused_options:
            setup[label] = ", ".join(value) if isinstance(value, list) else value
    return setup


def print_setup(setup: Mapping[str, str], inputs: CommandData, uses_sample_data: bool) -> None:
    """Print the preset, the model names and the dataset statistics.

    Args:
        setup: The result of `describe_setup`.
        inputs: The command's data.
        uses_sample_data: Whether to add a notice that the data is the packaged sample.
    """
    for label, name in setup.items():
        print_text(f"{label}: {name}")
    if uses_sample_data:
        print_text("data: the shipped, model-written sample (give yours with --data)")
    print_table(build_counts_table(inputs.counts, "Data"))


def open_output_directory(config: CommandConfig[Any]) -> OutputDirectory:
    """Create or reopen the directory that `--output_dir` names."""
    return OutputDirectory(config.resolved["output_dir"], config.command, config.resolved)


class RunContext:
    """The state of one command run. Creating it starts the run, and `finish` ends it.

    Args:
        config: The parsed options.
        inputs: The command's data.
        unused_options: Model options to omit from the report, because the run does not load those models.

    Attributes:
        setup: The preset and the model names, by label.
        on_sample: Whether the data is the packaged sample.
        output: The output directory.
        resources: The cache, counters and model memory, which are also attributes of the context.

    Raises:
        InputError: If the output directory is in use, or has another command's run or unrelated files.
    """

    def __init__(
        self, config: CommandConfig[Any], inputs: CommandData, unused_options: Sequence[str] = ()
    ) -> None:
        configure_process()

        self.inputs = inputs
        self.setup = describe_setup(config.resolved, unused_options)
        self.uses_sample_data = not config.resolved["data"] and not config.resolved.get("previous_run")
        print_setup(self.setup, inputs, self.uses_sample_data)

        self.output = open_output_directory(config)
        self.resources = RunResources(self.output.cache, provenance=self.output.provenance)
        self.cache = self.resources.cache
        self.counters = self.resources.counters
        self.memory = self.resources.memory
        self._earlier_usage = _read_usage(self.output)
        training_args = getattr(config.options, "training", None)
        self._tracking = start_tracking(training_args, config.resolved, self.output.path, self.resources)
        self._meter = UsageMeter()

    def finish(
        self,
        results: Mapping[str, object],
        message: str,
        tables: Sequence[Table] = (),
        charts: Sequence[Chart] = (),
        traces: Sequence[UserTrace] = (),
    ) -> dict[str, Any]:
        """Print the tables, write the reports, and then write `results.json`, which marks a finished run.

        Args:
            results: The command's entries in `results.json`.
            message: The last text to print.
            tables: Tables for the console and `report.html`.
            charts: Charts for `report.html`.
            traces: Per-user examples for `private.html`.

        Returns:
            The content of `results.json`.
        """
        counts = self.counters.to_dict()
        counts_table = build_counts_table(counts)
        for table in (counts_table, *tables):
            print_table(table)

        command = self.output.command
        report_tables = [*self.resources.tables, *tables]
        if is_main_process() and (report_tables or charts):
            details = [build_counts_table(self.inputs.counts, "Data"), counts_table]
            page = render_summary_page(command, self.setup, report_tables, charts, details)
            self.output.save_text(REPORT_FILE, page)
            message += f"\nThe report is {self.output.path / REPORT_FILE}."
        if is_main_process() and traces:
            self.output.save_text(PRIVATE_REPORT_FILE, render_private_page(command, traces))
        print_text(f"\n{message}")
        shared_results = {
            **self.setup,
            "data": self.inputs.counts,
            "counts": counts,
            **self.resources.results,
        }
        content = self.output.save_results({**shared_results, **results, USAGE_KEY: self._get_usage()})
        self._tracking.finish(content, tables)
        return content

    def _get_usage(self) -> dict[str, Usage]:
        """Return this launch's usage, or an earlier one's if that computed more tokens, as before a rerun."""
        usage = self._meter.to_dict()
        launches = [self._earlier_usage or usage, usage]
        return max(launches, key=lambda launch: launch[TOTAL_KEY]["tokens"])


def _read_usage(output: OutputDirectory) -> dict[str, Usage] | None:
    try:
        results = read_json(output.path / RESULTS_FILE)
    except FileNotFoundError, DamagedFileError:
        return None
    return results.get(USAGE_KEY) if isinstance(results, dict) else None
