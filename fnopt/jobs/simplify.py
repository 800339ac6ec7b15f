"""The call that users of onnxsim know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fnopt import notices
from fnopt.edits.changes import InputShape
from fnopt.errors import PassSkippedWarning, UnverifiedWarning, UsageError, VerificationError, listing
from fnopt.jobs.optimize import optimize

if TYPE_CHECKING:
    import onnx

    from fnopt.model.load import ModelLike

_FOLDING = ("fold_constants", "fold_known_sizes")
_RULES_OF_OPTIMIZERS = {
    "eliminate_common_subexpression": ("merge_common_subexpressions",),
    "eliminate_duplicate_initializer": ("merge_duplicate_weights",),
    "eliminate_identity": ("remove_copy",),
    "eliminate_nop_dropout": ("remove_dropout",),
    "fuse_add_bias_into_conv": ("fold_into_layer",),
    "fuse_bn_into_conv": ("fold_into_layer",),
    "fuse_consecutive_concats": ("flatten_concats",),
    "fuse_consecutive_slices": ("merge_slices",),
    "fuse_consecutive_transposes": ("merge_transposes",),
    "fuse_matmul_add_bias_into_gemm": ("form_gemm",),
    "fuse_pad_into_conv": ("absorb_pad",),
    "fuse_pad_into_pool": ("absorb_pad",),
    "fuse_qkv": ("merge_sibling_matmuls",),
    "fuse_transpose_into_gemm": ("absorb_transposes",),
}
_NOT_NEEDED = (
    *("test_input_shapes", "skip_shape_inference", "dynamic_input_shape", "include_subgraph", "inline_functions"),
    *("import_custom_schemas", "input_fill", "tensor_size_threshold", "custom_lib", "providers"),
)
"""onnxsim's keywords for things that fnopt works out itself, or does anyway."""


def simplify(
    model: ModelLike,
    check_n: int = 0,
    perform_optimization: bool = True,
    skip_fuse_bn: bool = False,
    overwrite_input_shapes: Mapping[str | None, InputShape] | None = None,
    *,
    skipped_optimizers: Sequence[str] | None = None,
    skip_constant_folding: bool = False,
    input_data: Mapping[str, Any] | None = None,
    unused_output: Sequence[str] | None = None,
    mutable_initializer: bool = False,
    input_shapes: Mapping[str | None, InputShape] | None = None,
    target_opset_version: int | None = None,
    check_rtol: float | None = None,
    check_atol: float | None = None,
    **not_needed: Any,
) -> tuple[onnx.ModelProto, bool]:
    """Run the standard pass, and return the model and whether its results agree, as `onnxsim.simplify` does.

    The result is always verified, whatever `check_n` is. If it differs, the model comes back with the edits alone.
    docs/migrating.md describes the keywords.
    """
    if unknown := [key for key in not_needed if key not in _NOT_NEEDED]:
        raise UsageError(f"fnopt.simplify does not take {listing(unknown)}; docs/migrating.md lists what it does take")
    skipped = [rule for name in skipped_optimizers or () for rule in _RULES_OF_OPTIMIZERS.get(name, (name,))]
    skipped += ["fold_into_layer"] * skip_fuse_bn + list(_FOLDING) * skip_constant_folding
    shapes = {name or "": shape for name, shape in (overwrite_input_shapes or input_shapes or {}).items()}
    edits: dict[str, Any] = {"input_shapes": shapes, "freeze_defaults": not mutable_initializer}
    edits |= {"opset": target_opset_version, "outputs": _other_outputs(model, unused_output) if unused_output else None}
    options = {"skip": skipped, "only": () if perform_optimization else _FOLDING}
    try:
        result = optimize(
            model, passes="standard", options=options, feeds=input_data, rtol=check_rtol, atol=check_atol, **edits
        )
    except VerificationError as error:
        notices.warn(PassSkippedWarning(str(error)), stacklevel=3)
        return optimize(model, passes=(), verify=False, **edits).to_proto(), False
    if (verification := result.report.verification) and verification.outcome != "verified":
        notices.warn(UnverifiedWarning(f"the result is not verified: {verification.reason}"), stacklevel=3)
    return result.to_proto(), True


def _other_outputs(model: ModelLike, unused: Sequence[str]) -> list[str]:
    from fnopt.model.load import load

    outputs = [value.name for value in load(model).skeleton.proto.graph.output]
    if unknown := [name for name in unused if name not in outputs]:
        raise UsageError(f"the model has no output {listing(unknown)}; its outputs are {listing(outputs)}")
    return [name for name in outputs if name not in unused]
