"""Corruptions of an input array, and helpers that check how a call responds to them."""

import itertools
import os
import random
import traceback
import warnings
import zlib

import numpy as np

import resolvent as rv


def _make_entry_corruption(value):
    def replace_random_entry(x, rng):
        x = x.copy()
        x.flat[rng.integers(x.size)] = value
        return x

    return replace_random_entry


def _to_single_precision(x):
    return x.astype(np.complex64 if np.iscomplexobj(x) else np.float32)


# The corruptions that only rescale the input. The factors are powers of two, so they cause no rounding.
SCALES = {"huge": 2.0**100, "tiny": 2.0**-100, "huge single": 2.0**100, "tiny single": 2.0**-100}
CORRUPTIONS = {
    "nan": _make_entry_corruption(np.nan),
    "inf": _make_entry_corruption(np.inf),
    "all nan": lambda x, rng: x * np.nan,
    "empty": lambda x, rng: x[:0],
    "constant": lambda x, rng: np.full_like(x, 3),
    "zero": lambda x, rng: np.zeros_like(x),
    "number": lambda x, rng: x.flat[0],
    "one entry": lambda x, rng: x[(slice(1),) * x.ndim],
    "one row": lambda x, rng: x[:1],
    "lower rank": lambda x, rng: x[0],
    "higher rank": lambda x, rng: np.stack([x, x]),
    "huge": lambda x, rng: x * SCALES["huge"],
    "tiny": lambda x, rng: x * SCALES["tiny"],
    "huge single": lambda x, rng: _to_single_precision(x * SCALES["huge"]),
    "tiny single": lambda x, rng: _to_single_precision(x * SCALES["tiny"]),
    "largest": lambda x, rng: x / abs(x).max() * 1e308,
    "largest single": lambda x, rng: _to_single_precision(x / abs(x).max() * 3e38),
    "subnormal": lambda x, rng: x * 1e-315,
    "spike": _make_entry_corruption(1e30),
    "negative": lambda x, rng: -x,
    "complex": lambda x, rng: x + 1j * rng.random(x.shape),
    "text": lambda x, rng: np.full(x.shape, "a"),
}
INVALID_SCALARS = np.nan, np.inf, -1, 0, 1e-300, 1e300, "a"


def sample_cases(count, *choices):
    """Return a seeded sample of `count` combinations of `choices`, or all of them if RESOLVENT_ALL_CASES is set."""
    cases = list(itertools.product(*choices))
    if os.environ.get("RESOLVENT_ALL_CASES"):
        return cases
    return [cases[index] for index in sorted(random.Random(0).sample(range(len(cases)), count))]


def corrupt_array(x, corruption_name):
    rng = np.random.default_rng(zlib.crc32(corruption_name.encode()))
    return CORRUPTIONS[corruption_name](np.asarray(x), rng)


def _is_deliberate_rejection(error):
    """Return whether `error` comes from a `raise` statement in this library or in scikit-learn's validation."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_in_library = any(f"/{package}/" in frame.filename for package in ("resolvent", "sklearn"))
    return (is_in_library and frame.line.startswith("raise")) or "could not convert string" in str(error)


def call_or_none_if_rejected(call, *arguments, **options):
    """Return the value of the call, or None if it deliberately rejects its input; any other error propagates.

    A returned `Result` must be finite. If it has not converged, it must have warned and must claim no guarantee.
    """
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", rv.ConvergenceWarning)
        try:
            value = call(*arguments, **options)
        except (ValueError, TypeError) as error:
            if not _is_deliberate_rejection(error):
                raise
            return None
    if isinstance(value, rv.Result):
        assert is_finite(value.x)
        assert not np.isnan([value.objective or 0, value.residual, value.weight or 0]).any()
        if not value.converged:
            assert caught_warnings
            assert value.guarantee.kind == "none"
    return value


def is_finite(x):
    return all(map(is_finite, x)) if isinstance(x, tuple | list) else bool(np.isfinite(np.asarray(x)).all())


def assert_close(x, expected, relative_tolerance):
    assert abs(np.asarray(x) - expected).max() <= relative_tolerance * abs(expected).max()
