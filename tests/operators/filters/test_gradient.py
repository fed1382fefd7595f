import numpy as np
import oracles

import resolvent as rv


def test_gradient_matches_numpy(rng):
    x = rng.normal(size=(4, 5))
    assert np.allclose(
        rv.Gradient(x.shape, (2, 1))(x),
        [oracles.compute_forward_difference(x, 0) / 2, oracles.compute_forward_difference(x, 1)],
    )
