"""A file that is read through a window gives what its bytes would."""

import pytest

from fnopt.model import file_wire, framing
from fnopt.model.load import load
from fnopt.model.sources import SourceFile
from tests.model.files import weighted, write
from tests.support import parse


@pytest.mark.parametrize("window", [32, 33, 47, 200, 1 << 20])
def test_a_window_may_end_anywhere(tmp_path, monkeypatch, window):
    monkeypatch.setattr(file_wire, "_WINDOW_BYTES", window)
    model = weighted()
    for length in range(0, 300, 7):
        model.graph.node.add(op_type="Abs", doc_string="location" * (length % 3) + "x" * length)
    (path := tmp_path / "m.onnx").write_bytes(content := model.SerializeToString())

    def survey(wire):
        graph = next(field for field in framing.fields(wire, 0, len(wire)) if field[0] == 7)
        return [
            (field, wire[field[2] : field[4]], wire.find(b"location", *field[3:]))
            for field in framing.fields(wire, *graph[3:])
        ]

    with SourceFile(path).wire() as wire:
        assert survey(wire) == survey(content)


def test_loading_does_not_read_the_weights(tmp_path, monkeypatch):
    path = write(tmp_path / "m.onnx", parse("() => (float[999,999] y) { y = Add(a, b) }", a=(999, 999), b=(999, 999)))
    lengths, read = [], SourceFile._read_bytes
    monkeypatch.setattr(SourceFile, "_read_bytes", lambda *given: lengths.append(given[-1]) or read(*given))
    load(path)
    assert 0 < sum(lengths) < path.stat().st_size / 50


@pytest.mark.parametrize("length", [0, 50, 58, 61, 62, 63, 100_000])
def test_text_is_recognized_after_comments_of_any_length(tmp_path, length):
    model = '<ir_version: 10, opset_import: ["" : 18]> main (float x) => (float y) { y = Abs(x) }'
    text = f"#{'x' * length}\n{model}"
    (tmp_path / "m").write_text(text, "utf-8")
    assert load(tmp_path / "m").skeleton.proto.graph.node[0].op_type == "Abs"
