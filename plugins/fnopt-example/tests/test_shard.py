import fnopt.testing

test_conformance = fnopt.testing.conformance("shard", runner=fnopt.PassRunner().add_gpus(2))

PRODUCT = "(float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
SHARDED = """(float[N,2] x) => (float[N,2] y) <float[2,1] left = {1, 3}, float[2,1] right = {2, 4}> {
    a = MatMul(x, left)  b = MatMul(x, right)  y = Concat<axis = -1>(a, b) }"""


def test_two_gpus_get_a_half_each(fnopt_runner):
    model = fnopt.testing.assert_becomes("shard", PRODUCT, SHARDED, runner=fnopt_runner.add_gpus(2))
    assert [node.metadata_props.get("device") for node in model.graph] == ["gpu:0", "gpu:1", None]


def test_results_are_cached_after_the_standard_pass(fnopt_cache):
    model, gpus = fnopt.testing.model_text(PRODUCT), ["gpu:0", "gpu:1"]
    reports = [fnopt.optimize(model, passes="standard,shard", devices=gpus).report for _ in range(2)]
    assert [(report.after.nodes, report.cached) for report in reports] == [(3, False), (3, True)]


def test_a_narrow_weight_stays_whole(fnopt_runner):
    fnopt.testing.assert_unchanged("shard", PRODUCT, runner=fnopt_runner.add_gpus(2), options={"least_columns": 2})


def test_one_gpu_or_the_interpreter_gets_the_whole(fnopt_runner):
    fnopt.testing.assert_unchanged("shard", PRODUCT, runner=fnopt_runner.add_gpus(1))
    fnopt.testing.assert_unchanged("shard", PRODUCT, runner=fnopt_runner.add_gpus(1).set_jit_level(0))
