import numpy as np

import resolvent as rv


def test_sensing_is_seeded():
    x = np.arange(12.0).reshape(3, 4)
    for kind in rv.GaussianSensing, rv.StructuredSensing:
        assert np.array_equal(kind(x.shape, 5, 1)(x), kind(x.shape, 5, 1)(x))
        assert not np.allclose(kind(x.shape, 5, 1)(x), kind(x.shape, 5, 2)(x))
