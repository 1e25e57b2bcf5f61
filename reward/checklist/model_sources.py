"""The judge and the writer that a `ChecklistReward` was given, and their stored form."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from reward.checklist.judges import Judge, load_judge
from reward.checklist.judges.loading import JudgeKind
from reward.checklist.judges.protocol import get_capabilities
from reward.checklist.writers import CatalogWriter, Writer
from reward.checklist.writers.loading import CATALOG_SUFFIXES, WriterSource
from reward.errors import InputError
from reward.models.device import DTypeLike
from reward.models.loading import load_model
from reward.models.protocol import LanguageModel
from reward.saving.manifest import ChecklistModels, ExternalObject
from reward.saving.saver import RewardSaver
from reward.storage.atomic_io import write_json
from reward.storage.run_config import KEYWORD_VALUES, resolve_name


@dataclass(frozen=True)
class ModelSources:
    """The arguments `judge`, `writer`, `judge_kind` and `dtype` of a `ChecklistReward`."""

    judge: str | Path | LanguageModel | Judge
    writer: WriterSource
    judge_kind: JudgeKind
    dtype: DTypeLike

    def resolve_paths(self) -> ModelSources:
        """Return a copy whose paths are valid in any working directory."""
        return replace(self, judge=_resolve_path(self.judge), writer=_resolve_path(self.writer))

    def to_stored(self, judge: Judge, writer: Writer, saver: RewardSaver) -> ChecklistModels:
        """Return the stored form. An object is stored by name if that name loads an equal one.

        Args:
            judge: The judge that was built from these sources.
            writer: The writer that was built from them.
            saver: Receives the catalog, and the objects that cannot be stored.
        """
        sources = self if isinstance(self.judge, str) else self._find_judge_name(judge)
        stored_judge = sources.judge if isinstance(sources.judge, str) else saver.add_object(judge, "judge")
        catalog = None
        stored_writer = None
        if isinstance(writer, CatalogWriter) and self._has_catalog_file():
            catalog = saver.reserve_part("catalog") + ".json"
            write_json(saver.directory / catalog, [entry.to_dict() for entry in writer.entries])
        else:
            stored_writer = sources._store_writer(saver)
        return ChecklistModels(
            judge=stored_judge,
            judge_kind=sources.judge_kind,
            writer=stored_writer,
            catalog=catalog,
            dtype=None if sources.dtype is None else str(sources.dtype).removeprefix("torch."),
        )

    def _has_catalog_file(self) -> bool:
        return isinstance(self.writer, str) and Path(self.writer).suffix in CATALOG_SUFFIXES

    def _find_judge_name(self, judge: Judge) -> ModelSources:
        """Return sources that load `judge` by name, or these sources if no name does."""
        model = get_capabilities(judge).language_model or judge
        checkpoint = getattr(model, "checkpoint", None)
        name = getattr(model, "name", None) or getattr(checkpoint, "name", None)
        if not isinstance(name, str):
            return self
        # `dtype` also applies to a writer that is loaded by name, so it may change only if there is none.
        has_named_writer = isinstance(self.writer, str) and self.writer not in KEYWORD_VALUES
        keeps_dtype = checkpoint is None or (has_named_writer and not self._has_catalog_file())
        dtype = self.dtype if keeps_dtype else getattr(checkpoint, "dtype", None)
        for kind in get_args(JudgeKind):
            with suppress(InputError):
                named_judge = load_judge(name, kind, dtype)
                if type(named_judge) is type(judge) and named_judge.fingerprint == judge.fingerprint:
                    return ModelSources(resolve_name(name), self.writer, kind, dtype)
        return self

    def _store_writer(self, saver: RewardSaver) -> str | ExternalObject | None:
        if self.writer is None or isinstance(self.writer, str):
            return self.writer
        if isinstance(self.writer, LanguageModel):
            with suppress(InputError):
                if load_model(self.writer.name, self.dtype).fingerprint == self.writer.fingerprint:
                    return resolve_name(self.writer.name)
        return saver.add_object(self.writer, "writer")


def _resolve_path(source: Any) -> Any:
    if isinstance(source, Path):
        return str(source.resolve()) if source.exists() else str(source)
    return resolve_name(source) if isinstance(source, str) else source
