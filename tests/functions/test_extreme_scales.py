import numpy as np
import pytest

import resolvent as rv


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("size", [20, 2000])
def test_single_precision_proxes_are_accurate_at_extreme_scales(rng, scale, size):
    x, counts = rng.normal(size=(2, size)), rng.random((2, size))
    for create_function in rv.L21, lambda: rv.GroupL2(np.arange(2 * size).reshape(2, -1) // 4), rv.L2:
        assert np.allclose(
            create_function().prox(np.float32(scale * x), scale).astype(float) / scale,
            create_function().prox(x),
            atol=1e-5,
        )
    result = rv.Poisson(scale * counts).prox(np.float32(scale * x), scale)
    assert result.dtype == np.float32
    assert np.allclose(result.astype(float) / scale, rv.Poisson(counts).prox(x), atol=1e-5)
