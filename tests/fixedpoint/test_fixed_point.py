import numpy as np
import pytest

import resolvent as rv

rng = np.random.default_rng(8)
Q = np.linalg.qr(rng.normal(size=(6, 6)))[0]
b = rng.normal(size=6)
CONTRACTION = rv.affine_map(0.9 * Q, b)
SOLUTION = np.linalg.solve(np.eye(6) - 0.9 * Q, b)
ROTATION = rv.Map(lambda x: np.array([1 - x[1], x[0]]), lipschitz=1)
BLOCKS = [slice(0, 1), slice(1, 3), [3, 4, 5]]


@pytest.mark.filterwarnings("ignore::resolvent.ConvergenceWarning")
@pytest.mark.parametrize("options", [{"max_iter": 1}, {"max_iter": 20}, {}, {"acceleration": "anderson"}])
def test_the_contraction_bound_holds(options):
    result = rv.fixed_point(CONTRACTION, np.zeros(6), **options)
    assert result.method == "picard"
    assert np.linalg.norm(result.x - SOLUTION) <= result.error_bound
    if "max_iter" not in options:
        assert result.error_bound < 1e-8 * np.linalg.norm(SOLUTION)
        assert (result.guarantee.kind, result.guarantee.basis) == ("fixed point", "proved")
        assert str(result.guarantee) == "estimated fixed point"


@pytest.mark.parametrize("options", [{}, {"relaxation": lambda n: 0.2 + 0.8 / (n + 1)}, {"acceleration": "anderson"}])
def test_a_rotation_needs_averaging(options):
    result = rv.fixed_point(ROTATION, [3.0, 0], **options)
    assert np.allclose(result.x, 0.5)
    assert result.guarantee.basis == "declared"


@pytest.mark.parametrize("relaxation", [1, lambda n: 1.5])
def test_relaxation_out_of_range_is_rejected(relaxation):
    with pytest.raises(ValueError, match="outside"):
        rv.fixed_point(ROTATION, [3.0, 0], relaxation=relaxation)


def test_map_without_constants_has_no_guarantee():
    result = rv.fixed_point(np.cos, [1.0])
    assert result.converged
    assert result.x == pytest.approx(np.cos(result.x))
    assert result.guarantee.kind == "none"


@pytest.mark.parametrize("acceleration", ["none", "anderson", "inertia"])
def test_a_translation_has_no_fixed_point(acceleration):
    with pytest.warns(rv.ConvergenceWarning):
        rv.fixed_point(rv.Map(lambda x: x + 1, lipschitz=1), [0.0], tol=1e-2, acceleration=acceleration)


def test_summable_errors_are_tolerated():
    noise = np.random.default_rng(0)
    errors = rv.Inexact(lambda x, n: CONTRACTION(x) + noise.normal(size=6) / (n + 1) ** 2, lambda n: 3 / (n + 1) ** 2)
    result = rv.fixed_point(CONTRACTION, np.zeros(6), errors=errors, tol=1e-4)
    assert np.linalg.norm(result.x - SOLUTION) <= result.error_bound < 1e-2
    assert result.guarantee.basis == "declared"
    with pytest.raises(ValueError, match="constant variance"):
        rv.fixed_point(CONTRACTION, np.zeros(6), errors=rv.Inexact(errors.apply, lambda n: 0.1))


def test_random_blocks_evaluate_only_active_blocks():
    calls = []

    def compute_block(x, index):
        calls.append(index)
        return 0.9 * Q[BLOCKS[index]] @ x + b[BLOCKS[index]]

    def solve_with_seed(seed):
        return rv.fixed_point(CONTRACTION, np.zeros(6), blocks=rv.RandomBlocks(BLOCKS, compute_block, 0.3, seed))

    result = solve_with_seed(1)
    assert np.allclose(result.x, SOLUTION)
    assert len(calls) / result.iterations == pytest.approx(0.9, abs=0.3)
    assert np.array_equal(solve_with_seed(1).x, result.x)
    assert not np.array_equal(solve_with_seed(2).x, result.x)


@pytest.mark.parametrize(
    ("T", "blocks", "probability", "message"),
    [
        (rv.as_map(rv.L1([1.0, 2, 3]) + rv.L1() @ Q[:3, :3], rv.CondatVu(0.9, 0.9)), BLOCKS, 0.5, "block-diagonal"),
        (rv.Map(np.cos), BLOCKS, 0.5, "averaged map"),
        (CONTRACTION, BLOCKS, [0.5, 0, 1], r"probability\[1\]=0"),
        (CONTRACTION, BLOCKS[1:], 0.5, "every entry"),
    ],
)
def test_invalid_random_blocks_are_rejected(T, blocks, probability, message):
    with pytest.raises(ValueError, match=message):
        rv.fixed_point(T, np.zeros(6), blocks=rv.RandomBlocks(blocks, lambda x, i: T(x)[blocks[i]], probability))
