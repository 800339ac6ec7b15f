"""Plans, which give each group of layers a form: trading time and bytes for error, and writing the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from fnopt.passes.tune.choices import Choice
from fnopt.passes.tune.editor import Editor, nodes_of
from fnopt.passes.tune.forms.base import Form, store_as_float16
from fnopt.passes.tune.forms.static import Grids, IntegerConvolution, links_before, write_link

Plan = Mapping[Choice, Form]
_Path: TypeAlias = "tuple[Choice, Form, _Path] | None"
"""The form of the latest convolution, and the path before it."""

_WORTH_OF_BYTES = 0.15
"""When the goal is speed, all the weights' bytes are worth this share of all the layers' time."""
_HUGE_SHARE = 0.15
_PRICES = np.geomspace(1e-3, 1e9, 500)


def expected_error(plan: Plan) -> float:
    return sum(choice.sensitivity * form.error for choice, form in plan.items())


class Planner:
    """Makes plans from the forms that are allowed."""

    def __init__(self, choices: Sequence[Choice], is_allowed: Callable[[Form], bool]) -> None:
        self._forms = {choice: list(filter(is_allowed, choice.forms)) for choice in choices}
        self._seconds = sum(choice.forms[0].seconds for choice in choices) or 1
        self._bytes = sum(choice.forms[0].nbytes for choice in choices) / _WORTH_OF_BYTES

    def cheapest(self, price: float = 0, held_in_integers: Choice | None = None) -> Plan:
        """Return the plan of the least cost, where a unit of expected error costs `price`."""
        plan: dict[Choice, Form] = {}
        # The best ways through the convolutions so far, by whether the last is in integers. Changing takes time.
        paths: dict[bool, tuple[float, _Path]] = {False: (0, None)}
        for choice, forms in self._forms.items():
            allowed = (form for form in forms if form.computes_in_integers or choice is not held_in_integers)
            costs = {form: self._cost(form) + price * choice.sensitivity * form.error for form in allowed}
            plan[choice] = min(costs, key=costs.__getitem__)
            if choice.group.kind in ("convolution", "window"):
                before, paths = paths, {}
                for form, cost in costs.items():
                    for was_integer, (total, path) in before.items():
                        crossing = choice.crossing_seconds / self._seconds * (was_integer != form.computes_in_integers)
                        if total + cost + crossing < paths.get(form.computes_in_integers, (np.inf,))[0]:
                            paths[form.computes_in_integers] = total + cost + crossing, (choice, form, path)
        path = min(paths.values(), key=lambda each: each[0])[1]
        while path is not None:
            choice, form, path = path
            plan[choice] = form
        return plan

    def ladder(self) -> list[Plan]:
        """Return the best plan for each amount of error, from the boldest to the most careful."""
        # Prices alone would skip the plans that keep one huge layer in integers, and spare all the others instead.
        huge = [
            choice
            for choice, forms in self._forms.items()
            if forms[0].seconds > _HUGE_SHARE * self._seconds and any(form.computes_in_integers for form in forms)
        ]
        found = (self.cheapest(price, held) for held in (None, *huge) for price in (0, *_PRICES))
        plans = sorted({tuple(plan.values()): plan for plan in found}.values(), key=expected_error)
        ladder, least = list[Plan](), math.inf
        for plan in plans:
            if (cost := sum(map(self._cost, plan.values()))) < least or not huge:
                ladder.append(plan)
                least = cost
        return ladder[::-1]

    def _cost(self, form: Form) -> float:
        return form.seconds / self._seconds + form.nbytes / self._bytes


def write_plan(
    model: ir.Model, plan: Plan, halved: Collection[ir.Value], grids: Grids, control_nodes: Collection[str]
) -> ir.Model:
    """Return a copy of the model with the plan's forms, and with the constants in `halved` stored as float16."""
    editor = Editor(model)
    for value in halved:
        store_as_float16(editor, value)
    for form in plan.values():
        form.write_weights(editor)
    layers = {layer.node: (layer, form) for form in plan.values() for layer in form.group.layers}
    links = links_before([layer.input for layer, form in layers.values() if isinstance(form, IntegerConvolution)])
    for node in nodes_of(model.graph):
        editor.move_before(node)
        if node in layers:
            layer, form = layers[node]
            if (output := form.write_layer(editor, layer, editor.value(layer.input))) is not None:
                if layer.addend is not None:
                    output = editor.add("Add", output, editor.value(layer.addend))
                editor.replace(layer.output, output)
        elif node in links:
            write_link(editor, node, links[node], grids[links[node]])
    return editor.finish(control_nodes)
