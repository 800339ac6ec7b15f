"""One-node models for every operator, at each opset where it changed, with each attribute and optional input set.

    for sample in samples():
        session(sample.model()).run(None, sample.feed())

ONNX Runtime does not run all of them: it lacks kernels for some versions, and refuses some attributes.
"""

from tests.operator_samples import classical, elementwise, layers, layout, structures  # noqa: F401 (they add recipes)
from tests.operator_samples.recipes import samples, schemas
from tests.operator_samples.sample import Sample
from tests.operator_samples.variants import with_other_sizes, with_other_types

__all__ = ["Sample", "samples", "schemas", "with_other_sizes", "with_other_types"]
