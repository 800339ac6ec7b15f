"""A converter to float16 that changes a note and not the node leaves a file that ONNX Runtime refuses."""

import numpy as np
import onnx
import pytest

import fnopt
from fnopt.model.load import load
from fnopt.model.packing import pack, to_proto
from fnopt.runtime.type_notes import repair_type_notes
from tests.support import assert_same_results, optimize_unverified, parse, session

FUNCTION = '<domain: "local", opset_import: ["" : 18]>'
# Each STALE is float in the sound model, and float16 in the one to repair.
MODELS = {
    "cast": """(float16[N,4] x) => (float16[N,4] y) <STALE[N,4] up> {
        up = Cast<to=1>(x)  s = Softmax(up)  y = Cast<to=10>(s) }""",
    "second output": """(float16[2,4] x) => (float16[2,4] y, float16[2,1] z) <STALE[2,1] mean> {
        g = Constant<value=float16[4] {1, 2, 3, 4}>()  y, mean = LayerNormalization(x, g)  z = Cast<to=10>(mean) }""",
    "constant": """(float[2] x) => (float[2] y) <STALE[2] k, STALE[2] t> {
        k = Constant<value_floats=[1.0, 2.0]>()  t = Mul(x, k)  y = Sin(t) }""",
    "sequence": """(float[2] x, int64 i) => (float[2] y) <seq(STALE[2]) s, STALE[2] t> {
        s = SequenceConstruct(x, x)  t = SequenceAt(s, i)  y = Sin(t) }""",
    "runtime's operator": """(float[2] x) => (float16[2] y) <STALE[2] t> {
        t = com.microsoft.FastGelu(x)  y = Cast<to=10>(t) }""",
    "runtime's operator in the default domain": """(float[2,2] x) => (float16[2,2] y)
        <STALE[2,2] t, float[2] g = {1, 2}> { t = SimplifiedLayerNormalization(x, g)  y = Cast<to=10>(t) }""",
    "branches": """(float[2] x, bool c) => (float16[2] y) <STALE[2] t> {
        t = If<then_branch = p () => (STALE[2] r) <STALE[2] e> { e = Exp(x)  r = Sin(e) },
            else_branch = q () => (STALE[2] s) { s = Sin(x) }>(c)  y = Cast<to=10>(t) }""",
    "loop": """(float[2] x, bool go) => (float[2] y, float[?,2] z) <int64 n = {2}> {
        y, z = Loop<body = b (int64 i, bool c, STALE[2] h) => (bool d, STALE[2] k, STALE[2] r) {
            d = Identity(c)  k = Tanh(h)  r = Abs(h) }>(n, go, x) }""",
    "scan": """(float[3,2] x) => (float[3,2] y) {
        y = Scan<num_scan_inputs=1, body = b (STALE[2] row) => (STALE[2] r) { r = Sin(row) }>(x) }""",
    "function": f"""(float[2] x, bool c) => (float[2] y) {{ y = local.F<to=1>(x, c) }}
        {FUNCTION} F <to> (a, c) => (b) {{ u = Cast<to: int = @to>(a)
            b = If<then_branch = p () => (STALE[2] r) {{ r = Exp(u) }},
                else_branch = q () => (STALE[2] s) {{ s = Sin(u) }}>(c) }}""",
}


def sound_and_stale(text):
    sound, stale = (parse(text.replace("STALE", name)) for name in ("float", "float16"))
    with pytest.raises(Exception, match=r"(?i)type"):
        session(stale)
    return sound, stale


def repaired(proto):
    model = load(proto).to_model()
    notes = repair_type_notes(model)
    return to_proto(pack(model)), notes


@pytest.mark.parametrize("name", MODELS)
def test_only_the_stale_types_change(name):
    sound, stale = sound_and_stale(MODELS[name])
    (expected, no_notes), (actual, notes) = repaired(sound), repaired(stale)
    assert actual == expected
    assert (len(no_notes), len(notes)) == (0, 1)


@pytest.mark.parametrize("keep_functions", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_standard_pass_writes_a_model_that_loads(name, keep_functions):
    sound, stale = sound_and_stale(MODELS[name])
    assert_same_results(optimize_unverified(stale, options={"keep_functions": keep_functions}).to_proto(), sound)


def test_a_repaired_model_is_verified_and_the_report_names_the_value():
    report = fnopt.optimize(sound_and_stale(MODELS["cast"])[1]).report
    assert report.verification.outcome == "verified"
    assert "Element types that the model declared wrongly are corrected: 'up'." in report.notes


def test_an_output_gets_the_type_that_it_has_and_the_report_says_so():
    sound, stale = sound_and_stale("(float[2] x) => (STALE[2] y) { y = Sin(x) }")
    result = optimize_unverified(stale)
    assert result.to_proto().graph.output == sound.graph.output
    assert "'y' was declared as float16, but the model computes it as float" in result.report.notes[0]


def test_a_note_on_an_initializer_follows_its_data():
    stale = parse("(float[2] x) => (float[2] y) <float16[2] w> { y = Mul(x, w) }", w=np.float32([2, 3]))
    model = load(stale).to_model()
    assert repair_type_notes(model)
    assert model.graph.initializers["w"].dtype == onnx.TensorProto.FLOAT


def test_a_function_that_is_called_with_two_types_loses_its_note():
    model = parse(f"""(float[2] x, float16[2] h) => (float[2] y, float16[2] z) {{ y = local.F(x)  z = local.F(h) }}
        {FUNCTION} F (a) => (b) <float[2] t> {{ t = Sin(a)  b = Cos(t) }}""")
    assert model.functions[0].value_info
    assert not repaired(model)[0].functions[0].value_info


def test_nothing_is_concluded_from_the_note_on_an_unknown_operator():
    model = parse("(float[2] x) => (float[2] y) <float16[2] t> { t = local.Unknown(x)  y = Sin(t) }")
    assert repaired(model)[1] == []
