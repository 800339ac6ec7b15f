import fnopt.testing

test_conformance = fnopt.testing.conformance("standard")


def test_an_even_function_ignores_the_sign():
    before = "(float[N] x) => (float[N] y) { n = Neg(x)  y = Cos(n) }"
    fnopt.testing.assert_becomes("standard", before, "{ y = Cos(x) }")


def test_an_odd_function_does_not():
    fnopt.testing.assert_unchanged("standard", "(float[N] x) => (float[N] y) { n = Neg(x)  y = Sin(n) }")
