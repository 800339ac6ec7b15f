"""The forms that each group of layers can take, with the time that each takes on this machine."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.balancing import choose_balance, producing_norm
from fnopt.passes.tune.calibration import Calibration
from fnopt.passes.tune.editor import FLOAT, Editor, attributes_of
from fnopt.passes.tune.forms.base import Evidence, Float16Storage, Form, fits_float16
from fnopt.passes.tune.forms.dynamic import IntegerWeights, ScalePerBlock, ScalePerRow, ScalePerTensor
from fnopt.passes.tune.forms.static import Grids, IntegerConvolution
from fnopt.passes.tune.forms.stored import IntegerStorage
from fnopt.passes.tune.layers import Group, Layer
from fnopt.passes.tune.options import Options
from fnopt.passes.tune.rounding import Precision
from fnopt.passes.tune.running import Runner, best_seconds

_TIMING_SECONDS, _SETTLING_SECONDS = 0.05, 0.15
_CACHED_BYTES = 64 << 20
_STORAGE_BLOCKS = range(64, 15, -2)
_PRODUCT_BLOCKS = (64, 32)
_MOST_ROWS_FOR_BLOCKS = 16
"""With more rows than this, the blockwise kernel gains little or nothing on float32."""
_DEEPEST_SUM = 2**31 // (255 * 128)
"""A longer sum of products of uint8 and int8 could overflow its 32 bits."""


@dataclass(eq=False)
class Choice:
    """A group, and the forms that it can take."""

    group: Group
    forms: list[Form]
    """The exact form comes first."""
    column_sizes: np.ndarray
    """The share of the error that falls on each output channel, as a factor on its amplitude."""
    crossing_seconds: float = 0
    """The time that it takes to bring a convolution's input from floats to integers, or back."""
    sensitivity: float = 0
    """How much of the quality budget a unit of squared error in the group's outputs uses up."""


class Chooser:
    """Makes the forms of each group, and times them."""

    def __init__(
        self, model: ir.Model, calibration: Calibration, grids: Grids, options: Options, context: fnopt.PassContext
    ) -> None:
        self._model, self._calibration, self._grids, self._options = model, calibration, grids, options
        self._context = context
        self._seconds: dict[Hashable, float] = {}

    def choice_for(self, group: Group) -> Choice | None:
        """Return None if no sample reaches the group, or if it meets numbers that are huge or not finite."""
        reload = functools.partial(Evidence, group, self._calibration)
        if not any(self._calibration.calls[layer.output] for layer in group.computing or group.layers):
            return None
        if not (evidence := reload()).is_in_range:
            return None
        forms = [Form(group), *([Float16Storage(group, evidence)] if fits_float16(evidence.weights) else [])]
        forms.append(IntegerStorage(group, evidence, Precision(8), reload))
        if self._options.goal == "size" and (block := _block(group, _STORAGE_BLOCKS)):
            forms.append(IntegerStorage(group, evidence, Precision(4, block), reload))
        sizes = np.einsum("kn,kn->n", evidence.weights, evidence.weights)
        choice = Choice(group, forms, np.sqrt(sizes / (sizes.mean() or 1)))
        # At level 0 the model is interpreted, and only ONNX Runtime has the integer operators.
        if (
            self._options.goal == "speed"
            and self._context.jit_level
            and group.computing
            and group.depth <= _DEEPEST_SUM
        ):
            forms += self._integer_forms(group, evidence, reload)
        return choice if all(math.isfinite(form.error) for form in forms) else None

    def measure_times(self, choice: Choice) -> None:
        """Call this after all rounding is done. NumPy's threads spin for a while after their work, and take a core."""
        group, (exact, *others) = choice.group, choice.forms
        if self._options.goal == "speed" and group.computing:
            exact.seconds = self._time(exact)
            for form in others:
                form.seconds = self._time(form) if form.computes_in_integers else exact.seconds
        if group.kind in ("convolution", "window") and others[-1].computes_in_integers:
            choice.crossing_seconds = self._crossing_rate * math.prod(self._input_shape(group))

    def _integer_forms(self, group: Group, evidence: Evidence, reload: functools.partial[Evidence]) -> list[Form]:
        is_portable = self._options.cpu == "any"
        if group.kind == "convolution":
            has_grids = all(self._grids[layer.input] and self._grids[layer.output] for layer in group.layers)
            return [IntegerConvolution(group, evidence, self._grids, is_portable=is_portable)] if has_grids else []
        balance = choose_balance(group, evidence.some_weights, evidence.fitting, evidence.testing)
        weights = IntegerWeights(group, evidence, balance, Precision(8, keeps_pairs_small=is_portable))
        forms: list[Form] = [ScalePerTensor(group, evidence, balance, weights)]
        if (rows := self._row_count(group)) > 1:
            forms.append(ScalePerRow(group, evidence, balance, weights))
        if rows <= _MOST_ROWS_FOR_BLOCKS and (block := _block(group, _PRODUCT_BLOCKS)):
            forms.append(ScalePerBlock(group, evidence, balance, block, reload))
        return forms

    def _input_shape(self, group: Group) -> tuple[int, ...]:
        return self._calibration.typical_shape(self._first_reached(group).input)

    def _first_reached(self, group: Group) -> Layer:
        return next(layer for layer in group.computing if self._calibration.calls[layer.output])

    def _row_count(self, group: Group) -> int:
        return math.prod(self._input_shape(group)) // (
            group.depth if group.kind == "product" else group.weights[0].shape[1]
        )

    def _time(self, form: Form) -> float:
        """Time the layers that read one input, in a model of their own. Groups that are alike are timed once."""
        group, calls, first = form.group, self._calibration.calls, self._first_reached(form.group)
        layers = [layer for layer in group.computing if layer.input is first.input]
        shape, settings = self._input_shape(group), repr(attributes_of(first.node))
        key = form.name, shape, settings, tuple(layer.weight.shape for layer in layers), not producing_norm(group)
        if key not in self._seconds:
            time.sleep(0 if self._seconds else _SETTLING_SECONDS)
            self._seconds[key] = self._time_alone(form, layers, shape)
        all_calls = sum(calls[layer.output] for layer in group.computing)
        # Timed alone, the weights stay in the CPU's cache. In a large model they must come from memory each time.
        share = sum(layer.weight.width for layer in layers) / group.width
        seconds = max(self._seconds[key], form.nbytes * share * self._seconds_per_byte)
        return seconds * all_calls / len(layers) / len(self._calibration.sizes)

    def _time_alone(self, form: Form, layers: Sequence[Layer], shape: tuple[int, ...]) -> float:
        if form.group.kind != "window" or not form.computes_in_integers:
            editor, data = self._empty_model(shape)
            return self._time_model(editor, [form.write_alone(editor, layer, data) for layer in layers], shape)
        # Between such layers the runtime cancels the Transposes, so they are given ones to cancel here too.
        editor, data = self._empty_model(shape := (shape[0], shape[2], shape[1]))
        data = editor.add("Transpose", data, perm=[0, 2, 1])
        outputs = (form.write_alone(editor, layer, data) for layer in layers)
        return self._time_model(editor, [editor.add("Transpose", each, perm=[0, 2, 1]) for each in outputs], shape)

    @functools.cached_property
    def _seconds_per_byte(self) -> float:
        """How long reading weights from memory takes, or 0 if the model is small enough to stay in the cache."""
        if sum(tensor.nbytes for tensor in self._model.graph.initializers.tensors()) < _CACHED_BYTES:
            return 0
        matrix, times = np.ones((4096, _CACHED_BYTES // 4 // 4096), np.float32), []
        for _ in range(8):  # NumPy does this, since a session would make two more copies of the matrix.
            start = time.perf_counter()
            np.dot(matrix, matrix[0])
            times.append(time.perf_counter() - start)
        time.sleep(_SETTLING_SECONDS)
        return min(times) / matrix.nbytes

    @functools.cached_property
    def _crossing_rate(self) -> float:
        """The seconds for each element. Integer convolutions take their channels last, so a crossing moves it too."""
        editor, data = self._empty_model(shape := (1, 64, 56, 56))
        moved = editor.add("Transpose", editor.add("QuantizeLinear", data, scale := np.float32(1)), perm=[0, 2, 3, 1])
        return self._time_model(editor, [editor.add("DequantizeLinear", moved, scale)], shape) / math.prod(shape)

    def _empty_model(self, shape: tuple[int, ...]) -> tuple[Editor, ir.Value]:
        data = ir.val("x", FLOAT, shape)
        graph = ir.Graph([data], [], nodes=[], opset_imports={"": self._model.opset_imports[""]}, name="layer")
        editor = Editor(ir.Model(graph, ir_version=self._model.ir_version))
        return editor, editor.value(data)

    def _time_model(self, editor: Editor, outputs: Sequence[ir.Value | None], shape: tuple[int, ...]) -> float:
        for output in filter(None, outputs):
            output.dtype = FLOAT
            editor.model.graph.outputs.append(output)
        feed = {"x": np.random.default_rng(0).random(shape, np.float32)}
        return best_seconds(Runner(editor.finish(), self._context), feed, _TIMING_SECONDS)


def _block(group: Group, lengths: Sequence[int]) -> int | None:
    return next((length for length in lengths if group.depth % length == 0), None)
