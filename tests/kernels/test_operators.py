"""Every version of every operator against ONNX Runtime: the interpreter, the derived shapes and the placement.

`--hypothesis-profile long` tries more combinations of attributes, and the other types and sizes at every version.
"""

import functools
import itertools
from collections import defaultdict

import pytest
from hypothesis import settings
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import fnopt
from fnopt.runtime.ort.support import NEWEST_OPSET
from tests.kernels.differential import (
    FAILS,
    NO_KERNEL,
    assert_same,
    assert_shapes_hold,
    has_no_defined_result,
    interpret,
    known_deviation,
    results_in_another_version,
    runtime_results,
)
from tests.operator_samples import samples, schemas, with_other_sizes, with_other_types
from tests.support import no_pass

pytestmark = pytest.mark.filterwarnings("ignore")

IS_LONG = settings().max_examples > 1000
SAMPLES = samples(16 if IS_LONG else 3)
TYPE_DEPENDENT = ("Gather", "GRU", "LSTM", "Mod", "ScatterElements", "ScatterND")


@functools.cache
def outcome(sample):
    """What ONNX Runtime makes of it: its results, or why it is no judge. It is not run where it would crash."""
    return known_deviation(sample) or runtime_results(sample)


def assert_each(check, chosen, at_least):
    """`check` returns True if it could judge the sample."""
    faults, count = [], 0
    for sample in chosen:
        try:
            count += not has_no_defined_result(sample) and bool(check(sample))
        except Exception as error:
            faults.append(f"{sample}: {' '.join(str(error).split())[:200]}")
    assert not faults, f"{len(faults)} faults:\n" + "\n".join(faults[:: len(faults) // 40 + 1])
    assert count >= at_least


def to_vary():
    """The samples of the newest version that ONNX Runtime runs. The quick run takes a few of each operator."""
    usable = (each for each in SAMPLES if outcome(each) != NO_KERNEL and each.inputs)
    for _, group in itertools.groupby(usable, lambda each: each.op):
        group = list(group)
        newest = [each for each in group if each.schema is group[-1].schema]
        yield from group[::3] if IS_LONG else newest[:: len(newest) // 3 + 1]


def parts_set_by(sample):
    inputs = (sample.formal(index).name for index, value in enumerate(sample.inputs) if value is not None)
    return {*sample.attributes, *inputs, *(output.name for output in sample.schema.outputs[: sample.output_count])}


def test_each_attribute_input_and_output_of_each_version_has_a_sample():
    kernels = [each for each in get_all_opkernel_def() if each.provider == "CPUExecutionProvider"]
    with_kernel = {(each.op_name, each.version_range[0]) for each in kernels if each.domain in ("", "ai.onnx.ml")}
    by_schema, missing = defaultdict(list), []
    for sample in SAMPLES:
        by_schema[sample.schema].append(sample)
    for schema in schemas():
        if schema.since_version > NEWEST_OPSET:
            continue
        # Where ONNX Runtime has a kernel, only the samples that it takes count.
        is_run = (schema.name, schema.since_version) in with_kernel
        taken = [each for each in by_schema[schema] if outcome(each) not in (NO_KERNEL, FAILS)]
        counted = taken if is_run else by_schema[schema]
        parts = {*schema.attributes, *(formal.name for formal in (*schema.inputs, *schema.outputs))}
        if lacking := parts.difference(*map(parts_set_by, counted)):
            missing.append(f"{schema.name}-{schema.since_version}: {sorted(lacking)}")
    assert not missing, "\n".join(missing)


def test_the_interpreter_gives_what_onnx_runtime_gives():
    def check(sample):
        expected = results_in_another_version(sample) if outcome(sample) == NO_KERNEL else outcome(sample)
        assert expected != FAILS, "compile would give it to ONNX Runtime, which fails to run it"
        actual = interpret(sample)
        if is_judged := isinstance(expected, list):
            assert_same(sample, actual, expected)
        return is_judged

    assert_each(check, SAMPLES, at_least=3000)


def test_the_derived_shapes_are_the_real_ones():
    def check(sample):
        if is_judged := outcome(sample) != NO_KERNEL:
            assert_shapes_hold(sample, outcome(sample) if isinstance(outcome(sample), list) else interpret(sample))
        return is_judged

    assert_each(check, SAMPLES, at_least=3000)


def test_with_other_types():
    def check(sample):
        expected = known_deviation(sample) or runtime_results(sample)
        if expected == FAILS:
            with pytest.raises(fnopt.RunError):  # or else `compile` should have interpreted it
                interpret(sample)
        if is_judged := isinstance(expected, list):
            assert_same(sample, interpret(sample), expected)
        return is_judged

    assert_each(check, (other for sample in to_vary() for other in with_other_types(sample)), at_least=1000)


@pytest.mark.parametrize("unequal", [False, True])
def test_with_sizes_of_zero_and_one(unequal):
    def check(sample):
        expected = known_deviation(sample) or runtime_results(sample)
        if is_judged := isinstance(expected, list):
            assert_same(sample, interpret(sample), expected)
            assert_shapes_hold(sample, expected)
        return is_judged

    others = (other for sample in to_vary() for other in with_other_sizes(sample, unequal))
    assert_each(check, others, at_least=200 if unequal else 1000)


def test_a_node_leaves_the_runtime_only_for_a_fault_that_a_sample_shows():
    typed = (other for each in to_vary() if each.op in TYPE_DEPENDENT for other in with_other_types(each))
    by_reason = defaultdict(list)
    for sample, reason in (*((each, outcome(each)) for each in SAMPLES), *((e, known_deviation(e)) for e in typed)):
        if isinstance(reason, str) and reason not in (NO_KERNEL, FAILS):
            by_reason[sample.op, reason].append(sample)
    assert len(by_reason) > 30
    for (op, reason), group in by_reason.items():
        # The fault with Expand is in the optimizer, which the judge runs without.
        witness = next((each for each in group if op == "Expand" or shows_a_fault(each)), None)
        assert witness, f"{op}: {reason}"
        compiled = fnopt.compile(witness.model(constants=True), registry=no_pass(), verify=False, cache=False)
        assert [(each.where, each.reason) for each in compiled.placement] == [("interpreter", reason)]
        assert_same(witness, compiled.run(None, witness.feed(constants=True)), interpret(witness))


def shows_a_fault(sample):
    results = runtime_results(sample)
    if not isinstance(results, list):
        return results == FAILS
    try:
        assert_same(sample, interpret(sample), results)
    except AssertionError:
        return True
    return False
