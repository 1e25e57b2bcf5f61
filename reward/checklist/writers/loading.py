"""Builds a writer from a name, a file, a model or an object."""

from pathlib import Path

from reward.checklist.judges import Judge
from reward.checklist.judges.protocol import get_capabilities
from reward.checklist.writers.catalog import CatalogWriter
from reward.checklist.writers.probe import ProbeWriter
from reward.checklist.writers.prompted import PromptedWriter
from reward.checklist.writers.protocol import Writer
from reward.checklist.writers.trained import GENERATOR_CONFIG_NAME, TrainedWriter
from reward.errors import InputError
from reward.models.backends.local import LocalModel
from reward.models.checkpoints import find_file
from reward.models.device import DTypeLike
from reward.models.embedding import Embedder
from reward.models.loading import load_model
from reward.models.protocol import LanguageModel

WriterSource = str | Path | LanguageModel | Writer | None

CATALOG_SUFFIXES = (".yaml", ".yml", ".json")


def load_writer(
    writer: WriterSource,
    judge: Judge,
    dtype: DTypeLike = None,
    max_criteria: int = 6,
    *,
    embedder: Embedder | None = None,
    num_checklists: int = 1,
) -> Writer:
    """Build a writer, without loading weights.

    Args:
        writer: "probe", "catalog", a catalog file, "prompted" (the judge's language model), the name of a
            trained generator or of a model to prompt, a `LanguageModel`, or a `Writer`, which is returned
            as is. None selects "prompted" if the judge has a language model, else "probe".
        judge: The reward's judge. A catalog writer scores past responses with it.
        dtype: The dtype of a model that is loaded by name.
        max_criteria: The maximum number of criteria in a checklist. A trained generator ignores it.
        embedder: The embedder of the probe writer. Defaults to `Embedder()`.
        num_checklists: The number of checklists that a prompted model samples for each query.

    Returns:
        The writer.

    Raises:
        InputError: If `writer` has an unsupported type, or is "prompted" and the judge has no language model.
    """
    judge_model = get_capabilities(judge).language_model
    if writer is None:
        writer = "probe" if judge_model is None else "prompted"
    if writer == "probe":
        return ProbeWriter(max_criteria, embedder or Embedder())
    if writer == "catalog":
        return CatalogWriter(judge, max_criteria=max_criteria)
    if writer == "prompted":
        if judge_model is None:
            raise InputError(
                f'writer="prompted" needs a language-model judge, got {type(judge).__name__}. '
                'Pass a model name as `writer`, or writer="probe".'
            )
        writer = judge_model
    if isinstance(writer, str | Path):
        return _load_named_writer(writer, judge, dtype, max_criteria, num_checklists)
    if isinstance(writer, LanguageModel):
        return PromptedWriter(writer, max_criteria, num_checklists)
    if isinstance(writer, Writer):
        return writer
    raise InputError(
        f"`writer` must be a name, a path, a LanguageModel or a Writer, got {type(writer).__name__}."
    )


def _load_named_writer(
    name: str | Path, judge: Judge, dtype: DTypeLike, max_criteria: int, num_checklists: int
) -> Writer:
    if Path(name).suffix in CATALOG_SUFFIXES:
        return CatalogWriter(judge, name, max_criteria)

    judge_model = get_capabilities(judge).language_model
    model = judge_model if judge_model and judge_model.name == str(name) else load_model(name, dtype)
    # A run directory resolves to the name of its model. Sharing avoids a second copy of the weights.
    if judge_model and judge_model.name == model.name:
        model = judge_model
    if isinstance(model, LocalModel):
        config_path = find_file(model.checkpoint.name, GENERATOR_CONFIG_NAME)
        if config_path:
            return TrainedWriter(model, config_path, judge, judge_model)
    return PromptedWriter(model, max_criteria, num_checklists)
