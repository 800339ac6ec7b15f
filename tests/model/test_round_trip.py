"""Nothing in the source is dropped."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

import fnopt
from tests.model.files import weighted, write
from tests.support import assert_same_results, parse

UNKNOWN_FIELD = b"\xc2\x3e\x05later"  # number 1000


@pytest.fixture(params=["none", "standard"])
def through(request, tmp_path):
    """Takes a model from file to file."""
    registry = fnopt.PassRegistry()
    registry.load(request.param)

    def through(model, **options):
        result = fnopt.optimize(write(tmp_path / "in.onnx", model), registry=registry)
        saved = onnx.load(result.save(tmp_path / "out.onnx", **options).path)
        assert options or saved == result.to_proto()
        return saved

    return through


def test_documentation_and_metadata(through):
    model = parse("(float[600] x) => (float[600] y) { t = Sub(x, large)  y = Sub(small, t) }", large=(600,), small=(1,))
    model.producer_name, model.model_version, model.domain = "someone", 7, "org.example"
    model.graph.input[0].type.denotation = "TENSOR"
    model.graph.value_info.append(helper.make_tensor_value_info("t", 1, [600]))
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info):
        part.doc_string = "déjà vu"
        part.metadata_props.add(key="key", value="value")
    assert through(model) == model


def test_fields_of_a_newer_onnx(through):
    model = parse("(float[600] x) => (float[600] y) { y = Sub(x, w) }", w=(600,))
    for part in (model, model.graph, model.graph.node[0], model.graph.input[0], model.graph.initializer[0]):
        part.MergeFromString(UNKNOWN_FIELD)
    assert through(model).SerializeToString() == model.SerializeToString()


def test_a_newer_field_that_cannot_be_carried_is_refused():
    model = parse("(float[2] x) => (float[2] y) { y = Elu<alpha=2.0>(x) }")
    model.graph.node[0].attribute[0].MergeFromString(UNKNOWN_FIELD)
    with pytest.raises(fnopt.ModelError, match=r"AttributeProto.*1000.*upgrade onnx"):
        fnopt.optimize(model)


def test_sparse_tensors_stay_sparse(through):
    values, indices = numpy_helper.from_array(np.float32([1, 2]), "w"), numpy_helper.from_array(np.array([3, 700]))
    sparse = helper.make_sparse_tensor(values, indices, [900])
    model = parse("(float[900] x) => (float[900] y) { n = Neg(w)  t = Mul(x, n)  y = Sub(t, c) }")
    model.graph.sparse_initializer.append(sparse)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    result = through(model)
    del result.graph.value_info[:]
    assert result == model


def test_map_types(through):
    model = parse(
        """<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 1]>
        main (float[N,2] x) => (seq(map(int64, float[])) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[1,2]>(x) }"""
    )
    assert through(model).graph.output == model.graph.output


def test_training_info_and_what_it_refers_to(through):
    model = parse("(float[2] x) => (float[2] y) { n = Neg(w)  h = Identity(x)  y = Mul(h, n) }", w=(2,), rate=(1,))
    info = model.training_info.add(
        algorithm=onnx.parser.parse_graph("step () => (float[2] v) { d = Mul(h, rate)  v = Sub(w, d) }")
    )
    info.update_binding.add(key="w", value="v")
    saved = through(model)
    assert saved.training_info == model.training_info
    assert not saved.metadata_props
    assert {"w", "rate"} == {tensor.name for tensor in saved.graph.initializer}
    assert {"h", "n"} <= {name for node in saved.graph.node for name in node.output}


def test_quantization_annotations_and_their_parameters(through):
    model = parse("(float[2] x) => (float[2] y) { t = Abs(x)  y = Neg(t) }", scale=(1,))
    model.graph.quantization_annotation.add(tensor_name="t").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="scale"
    )
    saved = through(model)
    assert saved.graph.quantization_annotation == model.graph.quantization_annotation
    assert [tensor.name for tensor in saved.graph.initializer] == ["scale"]


@pytest.mark.parametrize("external", [None, True])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    "kind", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT64", "INT8", "UINT32", "BOOL", "INT4", "COMPLEX64"]
)
def test_large_tensors_of_each_encoding(through, kind, raw, external):
    dtype = TensorProto.DataType.Value(kind)
    array = (np.arange(3003) % 7).reshape(3, 1001).astype(helper.tensor_dtype_to_np_dtype(dtype))
    model = parse("() => (float[] y) { y = local.Use(w) }")
    model.graph.initializer.append(
        numpy_helper.from_array(array, "w") if raw else helper.make_tensor("w", dtype, array.shape, array)
    )
    (tensor,) = through(model, **({"external_data": True} if external else {})).graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(tensor), array, strict=True)
    assert external or tensor == model.graph.initializer[0]


@pytest.mark.parametrize("external", [False, True])
def test_weights_in_constant_nodes_subgraphs_and_functions(through, external):
    model = parse(
        """(float[600] x, bool c) => (float[600] y) {
            k = Constant<value = float[1] {0}>()
            t = If<then_branch = a () => (float[600] p) <float[1] w = {0}> { p = Sub(k, w) },
                else_branch = b () => (float[600] q) { q = Neg(x) }>(c)
            y = local.F(t) }
        <domain: "local", opset_import: ["" : 18]> F (a) => (b) { k = Constant<value = float[1] {0}>()
            b = Mul(a, k) }"""
    )
    graph = model.graph
    for seed, tensor in enumerate(
        (
            graph.node[0].attribute[0].t,
            graph.node[1].attribute[0].g.initializer[0],
            model.functions[0].node[0].attribute[0].t,
        )
    ):
        tensor.CopyFrom(numpy_helper.from_array(np.random.default_rng(seed).random(600, np.float32), tensor.name))
    feeds = [{"x": np.ones(600, np.float32), "c": np.array(True)}]
    assert_same_results(through(model, external_data=external), model, feeds)


def test_each_kind_of_argument_gives_the_same(tmp_path):
    path = write(tmp_path / "m.onnx", external=True)
    arguments = [str(path), path, weighted(), weighted().SerializeToString(), ir.from_proto(weighted()), ir.load(path)]
    results = [fnopt.optimize(argument).to_proto() for argument in arguments]
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("length", [2, 2000])
def test_an_initializer_that_is_listed_twice_must_be_the_same(length):
    def listed_twice(second):
        model = parse(f"(float[{length}] x) => (float[{length}] y) {{ y = Mul(x, w) }}", w=first)
        model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, second.shape, second))
        return model

    first = np.arange(length, dtype=np.float32)
    (kept,) = fnopt.optimize(listed_twice(first)).to_proto().graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(kept), first)
    for other in (first[::-1], first[None]):
        with pytest.raises(fnopt.ModelError, match="the initializer 'w' is listed twice, with different contents"):
            fnopt.optimize(listed_twice(other))
