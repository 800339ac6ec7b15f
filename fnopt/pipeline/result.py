"""An optimized model, and the ways to take it away."""

from __future__ import annotations

import os
import time
from pathlib import Path

import onnx
import onnx_ir as ir

from fnopt.model import save
from fnopt.model.load import Loaded, load
from fnopt.model.memory import collection_paused
from fnopt.model.sources import SourceFile
from fnopt.model.stream import Progress
from fnopt.pipeline.report import Report


class Result:
    """Its weights are still in the source's files, which must stay as they are until it has been saved."""

    def __init__(self, model: ir.Model, report: Report, source: Loaded) -> None:
        self.report = report
        self._model: ir.Model | Loaded = model
        self._file: SourceFile | None = source.file
        self._data_files = source.data_files

    @property
    def model(self) -> ir.Model:
        if isinstance(self._model, Loaded):
            self._model = self._model.to_model()
        return self._model

    @property
    def control_rets(self) -> list[str]:
        return self.report.control_rets

    @property
    def control_rets_updated(self) -> bool:
        return self.report.control_rets_updated

    def to_proto(self) -> onnx.ModelProto:
        """The model with all its weights in memory."""
        with collection_paused():
            return save.to_proto(self.model)

    def save(
        self, path: str | os.PathLike[str], *, external_data: bool | None = None, progress: Progress | None = None
    ) -> save.Saved:
        """Write the model atomically. By default the weights go where the source had them, inline or in a data file."""
        start, target = time.perf_counter(), Path(path)
        in_place = self._file is not None and self._file.is_at(target)
        with collection_paused():
            saved = self.report.saved = save.save(
                self.model,
                target,
                external=True if external_data is None and self._data_files else external_data,
                source=self._file,
                source_data=self._data_files,
                progress=progress,
            )
            if in_place:  # the file that the weights were in is gone
                self._model = loaded = load(target)
                self._file, self._data_files = loaded.file, loaded.data_files
        self.report.seconds += time.perf_counter() - start
        return saved
