import click
import pytest

from fnopt.cli.parsing import parse_names, parse_options, parse_shapes, parse_sizes


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("x:1,3,224,224", {"x": [1, 3, 224, 224]}),
        ("x=1x3x224x224", {"x": [1, 3, 224, 224]}),
        ("input:0:1,3", {"input:0": [1, 3]}),
        ("input:0=1X3", {"input:0": [1, 3]}),
        ("x:[1, 3]", {"x": [1, 3]}),
        ("x[1,3]", {"x": [1, 3]}),
        ("x = (5,)", {"x": [5]}),
        ("x:[]", {"x": []}),
        ("x:-1,?,None,batch,8", {"x": [None, None, None, "batch", 8]}),
        ("x:?x3", {"x": [None, 3]}),
        ("a:1x2,b:3x4", {"a": [1, 2], "b": [3, 4]}),
        ("a:1,2 b:3,4", {"a": [1, 2], "b": [3, 4]}),
        ("a:1,2;input:0:3", {"a": [1, 2], "input:0": [3]}),
        ("1,3,224,224", {"": [1, 3, 224, 224]}),
        ("1x3", {"": [1, 3]}),
        ("input.1:1,3", {"input.1": [1, 3]}),
        ("onnx::Conv_0:1,3", {"onnx::Conv_0": [1, 3]}),
        ("0:1,3", {"0": [1, 3]}),
        ("my input:1,3", {"my input": [1, 3]}),
    ],
)
def test_spellings_of_shapes(text, shapes):
    assert parse_shapes(None, None, [text]) == shapes


@pytest.mark.parametrize("texts", [["x"], ["x:"], ["x:1.5"], ["x:-2"], ["x:1", "x:2"]])
def test_what_is_no_shape(texts):
    with pytest.raises(click.BadParameter):
        parse_shapes(None, None, texts)


def test_sizes_options_and_names():
    assert parse_sizes(None, None, ["batch=1,past_len + 1:9", "s0 = 2"]) == {"batch": 1, "past_len + 1": 9, "s0": 2}
    assert parse_options(None, None, ["a=1", "b=True", "c=x=y", "d=[1]", "e="]) == {
        "a": 1,
        "b": True,
        "c": "x=y",
        "d": [1],
        "e": "",
    }
    assert parse_names(None, None, ["a:0,b", r"c\,d"]) == ["a:0", "b", "c,d"]
