"""The built-in lossy pass, which spends a quality budget on speed or size. docs/tuning.md describes it.

It uses only what a third party's pass could: the names in `fnopt` and `fnopt.rules`, and the standard pass's hook.

Its modules share these terms:

- A *layer* is a MatMul, Gemm, Conv or Gather with a constant weight.
- A *group* is the layers that share a weight or an input.
- A *form* is one way to store and compute a group, such as int8 with a scale for each row.
- A *plan* gives each group a form, and a *candidate* is the model that a plan makes of the exact model.
- A *grid* is the 256 evenly spaced numbers that a tensor is rounded to.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import fnopt

if TYPE_CHECKING:
    import onnx_ir as ir


class TunePass:
    name = "tune"
    lossy = True

    def run(self, model: ir.Model, context: fnopt.PassContext) -> ir.Model:
        # It is imported here, as a job that finds its result in the cache loads the pass and never runs it.
        from fnopt.passes.tune.tuning import tune

        return tune(model, context)

    def cache_key(self) -> str:
        """The key of every lossy job already covers the code, the samples, the budget and the CPU."""
        return ""


@fnopt.hookimpl
def fnopt_pass() -> TunePass:
    return TunePass()
