"""Recipes for control flow, sequences, optionals and text."""

import numpy as np
import onnx

from tests.operator_samples.recipes import floats, maybe, one_of, recipe, strings

X, SEQUENCE = floats(2, 3, 4), [floats(2, 3), floats(2, 3), floats(2, 3)]

BRANCH = "branch () => (float[?] y) {{ y = Constant<value=float[{}] {{{}}}>() }}"
recipe(
    "If",
    one_of(np.array(True), np.array([False])),
    then_branch=BRANCH.format(2, "1, 2"),
    else_branch=BRANCH.format(2, "3, 4"),
)
LOOP = """body (int64 i, bool going, float[?] x) => (bool again, float[?] y, float[?] row) {
    again = Identity(going)  y = Add(x, x)  row = Neg(x) }"""
recipe("Loop", one_of(np.array(3), np.array(1)), maybe(np.array(True)), floats(4), body=LOOP, outputs=2)
SCAN = "body (float[?] sum, float[?] x) => (float[?] next, float[?] row) { next = Add(sum, x)  row = Sub(sum, x) }"
SCANNING = {"body": SCAN, "num_scan_inputs": 1, "outputs": 2}
recipe("Scan", maybe(np.int64([3, 2])), floats(2, 4), X, directions=maybe([1]), versions=[8], **SCANNING)
WAYS = {f"scan_{side}_{what}": maybe([1]) for side in ("input", "output") for what in ("axes", "directions")}
recipe("Scan", floats(4), floats(4, 4), versions=range(9, 100), **WAYS, **SCANNING)
recipe("Scan", floats(4), floats(3, 4), scan_output_axes=maybe([-1]), versions=range(11, 100), **SCANNING)
recipe(
    "SequenceMap",
    SEQUENCE,
    one_of(SEQUENCE, floats(3)),
    body="f (float[] a, float[] b) => (float[] c) { c = Add(a, b) }",
    outputs=1,
)

recipe("SequenceEmpty", dtype=maybe(onnx.TensorProto.INT64))
recipe("SequenceConstruct", X, maybe(floats(5)))
recipe("SequenceLength", SEQUENCE)
recipe("SequenceAt", SEQUENCE, position=one_of(0, -1))
recipe("SequenceErase", SEQUENCE, position=maybe(0, -2))
recipe("SequenceInsert", SEQUENCE, floats(2, 3), position=maybe(0, -1, 3))
recipe("ConcatFromSequence", SEQUENCE, axis=one_of(0, -1), new_axis=maybe(1))
recipe("SplitToSequence", floats(5, 5), split=maybe(2, [1, 4]), axis=maybe(-1), keepdims=maybe(0))
recipe("Optional", maybe(X), type=onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
recipe("OptionalGetElement", one_of(X, SEQUENCE))
recipe("OptionalHasElement", one_of(X, SEQUENCE, None))

WORDS = strings("Monday", "the", "The", "a b  c", "", " x,y,,z ")
recipe("StringConcat", WORDS, one_of(WORDS, strings("é")))
recipe("StringSplit", one_of(WORDS, WORDS.reshape(2, 3)), delimiter=maybe(",", " ", ""), maxsplit=maybe(1))
recipe("RegexFullMatch", WORDS, pattern=one_of("[Tt]he", r"\w+", ".*,.*"))
recipe(
    "StringNormalizer",
    one_of(WORDS, WORDS[None], strings("the")),
    case_change_action=maybe("LOWER", "UPPER", "NONE"),
    is_case_sensitive=maybe(1),
    stopwords=maybe(["the"], ["b", "monday"]),
    locale="C",
)
GRAMS = {"min_gram_length": one_of(1, 2), "max_gram_length": 2, "max_skip_count": one_of(0, 2)}
GRAMS |= {"mode": one_of("TF", "IDF", "TFIDF"), "ngram_counts": [0, 2], "weights": maybe([0.5, 2, 3, 4])}
GRAMS |= {"ngram_indexes": one_of([0, 1, 2, 3], [3, 1, 0, 2])}
TOKENS = np.int64([[1, 2, 1, 3, 2, 3], [3, 3, 1, 1, 2, 2]])
recipe("TfIdfVectorizer", one_of(TOKENS, TOKENS[0]), pool_int64s=[1, 3, 1, 2, 2, 3], **GRAMS)
recipe("TfIdfVectorizer", TOKENS.astype(str).astype(object), pool_strings=list("131223"), **GRAMS)
recipe("ImageDecoder", np.frombuffer(b"P6 2 1 255 abcxyz", np.uint8), pixel_format=maybe("BGR", "Grayscale"))
