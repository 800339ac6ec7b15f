import numpy as np

import fnopt.testing


def test_peaks_are_found_up_to_the_bound():
    model = fnopt.testing.model_text("(float[N] x) => (int64[M] y) { a = Abs(x)  y = example.Peaks<most = 2>(a) }")
    (places,) = fnopt.compile(model, cache=False).run(None, {"x": np.float32([0, -3, 1, 2, 0, 5, 0])})
    assert places.tolist() == [1, 3]
