"""An optimized model, which can be saved or converted."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from fnopt.errors import SaveError
from fnopt.jobs.report import Report
from fnopt.model.memory import collection_paused
from fnopt.model.save import Packed, Saved, failing_to_write, save
from fnopt.model.stream import Progress
from fnopt.paths import names_a_folder

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

    from fnopt.cache.content import Content
    from fnopt.model.load import Loaded


class Result:
    """An optimized model. Its weights are still in the source's files, which must not change until it is saved.

    One from the cache is saved as it is packed, with no need for onnx, unless its model has been asked for.
    """

    def __init__(
        self, model: ir.Model | Packed, report: Report, source: Content | Loaded, unpacked: ir.Model | None = None
    ) -> None:
        """If `model` is packed, `unpacked` may be the same model as IR, which saves unpacking it."""
        self.report = report
        self._packed = model if isinstance(model, Packed) else None
        self._model = unpacked if isinstance(model, Packed) else model
        self._file, self._data_files = source.file, source.data_files

    @property
    def model(self) -> ir.Model:
        model, self._packed = self.read_only_model(), None  # the caller may edit it
        return model

    @property
    def control_rets(self) -> list[str]:
        return self.report.control_rets

    @property
    def control_rets_updated(self) -> bool:
        return self.report.control_rets_updated

    def read_only_model(self) -> ir.Model:
        """Return the model to a caller that does not change it."""
        from fnopt.model.packing import unpack

        if self._model is None:
            assert self._packed is not None
            with collection_paused():
                self._model = unpack(self._packed)
        return self._model

    def to_proto(self) -> onnx.ModelProto:
        """Return the model with all its weights in memory."""
        from fnopt.model.packing import to_proto

        with collection_paused():
            return to_proto(self._pack())

    def save(
        self, path: str | os.PathLike[str], *, external_data: bool | None = None, progress: Progress | None = None
    ) -> Saved:
        """Write the model atomically. By default the weights go where the source had them, inline or in a data file."""
        if names_a_folder(path):
            raise SaveError(f"{os.fspath(path)}: it names a folder, not a file")
        start, target = time.perf_counter(), Path(path)
        in_place = self._file is not None and self._file.is_at(target)
        with collection_paused():
            with failing_to_write(target):
                packed = self._pack()
            saved = self.report.saved = save(
                packed,
                target,
                external=True if external_data is None and self._data_files else external_data,
                source=self._file,
                source_data=self._data_files,
                progress=progress,
            )
            if in_place:  # the file that the weights were in is gone
                from fnopt.model.load import load
                from fnopt.model.packing import pack_skeleton

                loaded = load(target)
                self._model, self._packed = None, pack_skeleton(loaded.skeleton)
                self._file, self._data_files = loaded.file, loaded.data_files
        self.report.seconds += time.perf_counter() - start
        return saved

    def _pack(self) -> Packed:
        if self._packed:
            return self._packed
        from fnopt.model.packing import pack

        return pack(self.read_only_model())
