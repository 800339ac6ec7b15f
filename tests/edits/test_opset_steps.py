"""Every version step of every operator, on one-node samples."""

import dataclasses
import itertools
from collections import defaultdict

import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_opkernel_def

import fnopt
from fnopt.edits.opset.table import STEPS, conversions
from fnopt.graph.operators import RANDOM
from tests.edits.raising import check_against_the_schemas, raised
from tests.operator_samples import samples
from tests.support import assert_close, parse, run

NEWEST = onnx.defs.onnx_opset_version()
VERSIONS = defaultdict(list)
for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
    if not schema.domain:
        VERSIONS[schema.name].append(schema)
CHANGES = [(old, new) for versions in VERSIONS.values() for old, new in itertools.pairwise(versions)]
RUNTIME_KERNELS = {(kernel.op_name, kernel.version_range[0]) for kernel in get_all_opkernel_def() if not kernel.domain}
IN_EVERY_OPSET = {"MemcpyFromHost", "MemcpyToHost", "SimplifiedLayerNormalization"}


def test_the_table_has_exactly_the_steps_of_the_schemas_and_of_onnx_runtimes_own_operators():
    own = {op for op, since in RUNTIME_KERNELS if op not in VERSIONS or since < VERSIONS[op][0].since_version}
    ends = {(op, VERSIONS[op][0].since_version if op in VERSIONS else 10) for op in own - IN_EVERY_OPSET}
    listed = {(op, opset) for op, steps in STEPS.items() for opset in steps}
    assert listed == {(new.name, new.since_version) for _, new in CHANGES} | ends


def test_a_step_is_said_to_mean_the_same_only_if_it_takes_nothing_away():
    def keeps_all(old, new):
        pairs = [*zip(old.inputs, new.inputs, strict=False), *zip(old.outputs, new.outputs, strict=False)]
        return (
            all(name in new.attributes for name in old.attributes)
            and all(each.default_value == new.attributes[name].default_value for name, each in old.attributes.items())
            and all(
                name in old.attributes and old.attributes[name].required
                for name, each in new.attributes.items()
                if each.required
            )
            and new.min_input <= old.min_input <= old.max_input <= new.max_input
            and new.min_output <= old.min_output <= old.max_output <= new.max_output
            and all(before.types <= after.types for before, after in pairs)
            and not new.deprecated
        )

    same = [(old, new) for old, new in CHANGES if STEPS[new.name][new.since_version].convert is None]
    assert [(new.name, new.since_version) for old, new in same if not keeps_all(old, new)] == []


def outcome(runner, model, feed):
    try:
        return runner(model, {name: value.copy() for name, value in feed.items()})
    except Exception:
        return None


def interpret(model, feed):
    return fnopt.InterpreterExecutable(model).run(None, feed)


def is_comparable(sample):
    return sample.op not in {*RANDOM} - {"Dropout"} and "sparse_value" not in sample.attributes


def check_sample(sample, targets, constants):
    """The targets at which the raised sample was compared with the original."""
    if sample.op == "Dropout" and sample.opset < 7:  # by default it is random, and in test mode its mask has no value
        sample = dataclasses.replace(sample, attributes=sample.attributes | {"is_test": 1}, output_count=1)
    model, feed = sample.model(constants, dynamic=not constants), sample.feed(constants)
    runner, expected = run, outcome(run, model, feed)
    if expected is None:
        runner, expected = interpret, outcome(interpret, model, feed)
    if expected is None:
        return []
    for target in targets:
        try:
            result = raised(model, target, exact=runner is interpret)
            check_against_the_schemas(result)
            actual = runner(result, feed)  # so what ran in ONNX Runtime must go on running there
            if is_comparable(sample):
                assert_close(actual, expected)
        except Exception as error:
            error.add_note(f"{sample}, raised to opset {target}")
            raise
    return targets


@pytest.mark.parametrize("op", sorted(op for op, versions in VERSIONS.items() if len(versions) > 1))
def test_raised_samples_give_the_same_results(op):
    compared = set()
    for sample in samples():
        if sample.op == op and not sample.schema.domain:
            later = sorted(opset for opset in STEPS[op] if opset > sample.opset)
            is_converted = bool(conversions(op, sample.opset, NEWEST))
            for constants in (True, False)[: 1 + is_converted] if later else ():
                compared.update(check_sample(sample, {later[0], NEWEST, *(later * is_converted)}, constants))
    assert compared >= {new.since_version for new in VERSIONS[op][1:]}


def test_a_step_that_a_newer_onnx_brings_is_refused(monkeypatch):
    monkeypatch.delitem(STEPS["Relu"], 14)
    conversions.cache_clear()
    try:
        with pytest.raises(fnopt.ModelError, match="Relu node 'y' changes in opset 14 in a way"):
            raised(parse("(float[2] x) => (float[2] y) { y = Relu(x) }", 13), 15)
    finally:
        conversions.cache_clear()
