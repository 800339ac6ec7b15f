"""Finding the boldest plan that keeps the budget, and that makes the model faster."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.calibration import Calibration
from fnopt.passes.tune.choices import Choice, Chooser
from fnopt.passes.tune.editor import array_of
from fnopt.passes.tune.forms.base import Form, fits_float16
from fnopt.passes.tune.forms.static import IntegerConvolution, links_before
from fnopt.passes.tune.layers import Group
from fnopt.passes.tune.options import Options
from fnopt.passes.tune.planning import Plan, Planner, expected_error, write_plan
from fnopt.passes.tune.running import LEAST_SPEED_UP, speed_up
from fnopt.passes.tune.sensitivity import measure_sensitivities
from fnopt.passes.tune.trials import Trial, try_model

_ALLOWED_FORMS: tuple[Callable[[Form], bool], ...] = (
    lambda form: True,
    lambda form: not isinstance(form, IntegerConvolution),
    lambda form: not form.computes_in_integers,
)
"""If a whole model turns out no faster than its layers promised, the search starts again with fewer forms."""
_LIMITS = (1, 0.7, 0.2)
"""The share of the budget to stay within, at first and after each refusal by the job."""
_AIM, _NEAR_ENOUGH = 0.9, 0.8
_TRIALS_TO_IMPROVE, _MOST_TRIALS = 4, 7


class Search:
    """Calibrates the model and times its layers when it is made. `run` then tries plans."""

    def __init__(
        self,
        model: ir.Model,
        groups: Sequence[Group],
        others: Sequence[ir.Value],
        options: Options,
        context: fnopt.PassContext,
    ) -> None:
        """`others` are the large constants that are no layer's weights."""
        self._model, self._context = model, context
        convolutions = [layer for group in groups for layer in group.layers if layer.kind == "convolution"]
        convolutions *= options.goal == "speed"
        links = links_before([layer.input for layer in convolutions])
        inner = {*(layer.input for layer in convolutions), *(value for node in links for value in node.inputs)}
        ranged = [*(value for layer in convolutions for value in (layer.input, layer.output)), *links.values()]
        self._calibration = calibration = Calibration(model, groups, ranged, context)
        # Near an output, the rare large values are the confident answers, and must not be clipped.
        self._grids = {value: calibration.grid(value, may_clip=value in inner) for value in ranged}
        calibration.release_probe()
        self._halved = [value for value in others if fits_float16(array_of(value))]
        chooser, self.choices = Chooser(model, calibration, self._grids, options, context), list[Choice]()
        for done, group in enumerate(groups):
            context.progress("Rounding weights", done, len(groups))
            self.choices += filter(None, [chooser.choice_for(group)])
        for done, choice in enumerate(self.choices):
            context.progress("Timing layers", done, len(self.choices))
            chooser.measure_times(choice)
        self._trials: dict[tuple[Form, ...], Trial | None] = {}
        self._knows_sensitivities = False

    def run(self) -> tuple[Plan, ir.Model] | None:
        """Return the plan and its model, or None if only the exact model will do."""
        with contextlib.closing(self._calibration):
            budget, limits = self._context.quality, list(_LIMITS)
            assert budget is not None
            for planner in (Planner(self.choices, is_allowed) for is_allowed in _ALLOWED_FORMS):
                refused = math.inf
                while limits and (plan := self._plan_within(planner, min(limits[0], refused))) is not None:
                    if not self._halved and all(form is choice.forms[0] for choice, form in plan.items()):
                        return None
                    model = self._write(plan)
                    if any(form.computes_in_integers for form in plan.values()) and not self._is_faster(model):
                        break
                    self._context.progress("Checking the result", 0, 0)
                    if budget.accepts(model):
                        return plan, model
                    refused = self._usage(plan) * _LIMITS[1]
                    limits.pop(0)
                    if not refused:  # The samples show no loss, so no lower limit would rule this plan out.
                        self._trials[tuple(plan.values())] = None
        return None

    def _plan_within(self, planner: Planner, limit: float) -> Plan | None:
        plan = self._boldest_within(planner, limit)
        if plan is None and self._halved:  # Every plan has stored these as float16, which may be what loses too much.
            self._halved, self._trials = [], {}
            return self._boldest_within(planner, limit)
        return plan

    def _boldest_within(self, planner: Planner, limit: float) -> Plan | None:
        if self._usage(boldest := planner.cheapest()) <= limit:
            return boldest
        if not self.choices:
            return None
        self._measure_sensitivities(boldest)
        ladder = planner.ladder()
        errors = np.array([expected_error(plan) for plan in ladder])
        fails, holds = 0, len(ladder)  # The boldest plan that holds lies after the one and up to the other.
        for count in range(_MOST_TRIALS):
            if holds == len(ladder):
                # The usage is about proportional to the expected error. Each miss makes the next guess more careful.
                wanted = errors[fails] * max(_AIM * limit / self._usage(ladder[fails]) / 2**count, 0.01)
            elif count < _TRIALS_TO_IMPROVE and self._usage(ladder[holds]) < _NEAR_ENOUGH * limit:
                usages = [min(self._usage(ladder[place]), 100 * limit) for place in (holds, fails)]
                wanted = np.interp(_AIM * limit, usages, errors[[holds, fails]])
            else:
                break
            if holds - fails < 2:
                break
            place = int(np.clip(np.count_nonzero(errors > wanted), fails + 1, holds - 1))
            fails, holds = (fails, place) if self._usage(ladder[place]) <= limit else (place, holds)
        return ladder[holds] if holds < len(ladder) else None

    def _usage(self, plan: Plan) -> float:
        trial = self._trial(plan)
        return math.inf if trial is None else trial.worst

    def _trial(self, plan: Plan) -> Trial | None:
        """Return None if the candidate does not run, as may happen where a size depends on the data."""
        if (key := tuple(plan.values())) not in self._trials:
            title = f"Trying candidate {len(self._trials) + 1}"
            try:
                self._trials[key] = try_model(self._write(plan), self._calibration, self._context, title)
            except (fnopt.RunError, fnopt.CompileError):
                self._trials[key] = None
        return self._trials[key]

    def _measure_sensitivities(self, plan: Plan) -> None:
        if not self._knows_sensitivities:
            assert self._context.quality is not None
            ones = dict.fromkeys(self._context.quality.kinds, 1.0)
            # A layer that is exact in this plan may still take a rougher form in another.
            errors = {choice: max(form.error for form in choice.forms) for choice in plan}
            measure_sensitivities(errors, self._trial(plan) or Trial(ones, ones), self._calibration, self._context)
            self._knows_sensitivities = True
            self._calibration.release_probe()

    def _write(self, plan: Plan) -> ir.Model:
        return write_plan(self._model, plan, self._halved, self._grids, self._context.control_rets)

    def _is_faster(self, model: ir.Model) -> bool:
        self._context.progress("Timing the result", 0, 0)
        self._calibration.release_probe()
        return speed_up(self._model, model, self._context) >= LEAST_SPEED_UP


def plan_details(plan: Plan) -> Iterator[dict[str, str | float]]:
    """Yield a row of the report for each layer."""
    total = expected_error(plan)
    for choice, form in plan.items():
        exact, layers = choice.forms[0], choice.group.layers
        width = sum(layer.weight.width for layer in layers)
        for layer in layers:
            share = layer.weight.width / width
            row: dict[str, str | float] = {"layer": layer.label, "operator": layer.node.op_type, "form": form.name}
            row["rms error"] = float(f"{math.sqrt(form.error):.2g}")
            row |= {"% of the loss": round(100 * share * choice.sensitivity * form.error / total, 1)} if total else {}
            row["ms saved"] = round(1e3 * share * (exact.seconds - form.seconds), 3)
            row["kB saved"] = round(share * (exact.nbytes - form.nbytes) / 1e3)
            yield row
