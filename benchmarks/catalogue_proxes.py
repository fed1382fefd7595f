"""The function cases of the catalogue. Each call is one prox evaluation."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import resolvent as rv
from benchmarks.catalogue_operators import Call, Calls, CatalogueCase

STEP = 0.3


def _prepare_prox(function: rv.Function, x: np.ndarray, step: float, **peers: Any) -> Calls:
    """`peers` holds each library's function object. SCICO's prox is JIT-compiled and receives a JAX array."""
    import jax

    jax.config.update("jax_enable_x64", True)
    calls: dict[str, Call] = {}
    for name, peer in peers.items():
        if name == "SCICO":
            uncompiled = partial(peer.prox, lam=step)
            jax_array = jax.numpy.asarray(x)
            # This prox branches on a value, which JAX cannot compile.
            compiled = uncompiled if type(peer).__name__ == "SetDistance" else jax.jit(uncompiled)
            calls[name] = lambda compiled=compiled, jax_array=jax_array: compiled(jax_array).block_until_ready()
        else:
            calls[name] = partial(peer, step, x) if name == "SigPy" else partial(peer.prox, x.ravel(), step)
    return partial(function.prox, x, step), calls


def _crop_to_matrix(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)[:600, :600].copy()


def _create_symmetric_matrix(x: np.ndarray) -> np.ndarray:
    matrix = _crop_to_matrix(x)
    size = min(matrix.shape)
    square = matrix[:size, :size]
    return square + square.T


def _prepare_poisson(x: np.ndarray, counts: np.ndarray) -> Calls:
    import deepinv
    import torch

    peer_function = deepinv.optim.PoissonLikelihood()
    tensors = [torch.from_numpy(array)[None] for array in (x, counts)]
    return partial(rv.Poisson(counts).prox, x, STEP), {
        "DeepInverse": partial(peer_function.prox_d, *tensors, gamma=STEP)
    }


def _prepare_affine_set(x: np.ndarray) -> Calls:
    import pylops
    import pyproximal

    rows = x.reshape(len(x), -1)[: len(x) // 4]
    peer_function = pyproximal.AffineSet(pylops.MatrixMult(rows, dtype=x.dtype), rows[:, 0].copy(), 12)
    return _prepare_prox(rv.AffineSet(rows, rows[:, 0]), x[-1].ravel(), STEP, PyProximal=peer_function)


def generate_prox_cases(x: np.ndarray) -> Iterator[CatalogueCase]:
    import pyproximal as pp
    import scico.functional as sc
    from sigpy import prox as sp

    shape = x.shape
    size = x.size
    radius = 0.1 * float(abs(x).sum())
    y = abs(np.flip(x))
    # x lies outside this half-space. For a point inside it, PyProximal would only return its argument.
    offset = float(np.vdot(x, y)) - 10

    def project_onto_unit_box(v: np.ndarray) -> np.ndarray:
        return v.clip(0, 1)

    def create_case(
        name: str, function: rv.Function, array: np.ndarray = x, step: float = STEP, **peers: Any
    ) -> CatalogueCase:
        return CatalogueCase(name, partial(_prepare_prox, function, array, step, **peers))

    yield create_case("L1", rv.L1(), SCICO=sc.L1Norm(), SigPy=sp.L1Reg(shape, 1.0), PyProximal=pp.L1())
    yield create_case("SquaredL2", rv.SquaredL2(y), PyProximal=pp.L2(b=y.ravel()), SigPy=sp.L2Reg(shape, 1.0, y))
    yield create_case("L2", rv.L2(), PyProximal=pp.Euclidean(), SCICO=sc.L2Norm())
    yield create_case("Huber", rv.Huber(), SCICO=sc.HuberNorm(), PyProximal=pp.Huber(1.0))
    yield create_case("ElasticNet", rv.ElasticNet(), SigPy=sp.L2Reg(shape, 0.5, proxh=sp.L1Reg(shape, 0.5)))
    yield create_case("Box", rv.Box(-0.5, 0.5), SigPy=sp.BoxConstraint(shape, -0.5, 0.5), PyProximal=pp.Box(-0.5, 0.5))
    yield create_case("NonNegative", rv.NonNegative(), SCICO=sc.NonNegativeIndicator(), PyProximal=pp.Box(0))
    yield create_case("LInfBall", rv.LInfBall(0.5), SigPy=sp.LInfProj(shape, 0.5), PyProximal=pp.Box(-0.5, 0.5))
    yield create_case("L2Ball", rv.L2Ball(1.0), SCICO=sc.L2BallIndicator(), PyProximal=pp.EuclideanBall(0, 1.0))
    yield create_case("L1Ball", rv.L1Ball(radius), SigPy=sp.L1Proj(shape, radius), PyProximal=pp.L1Ball(size, radius))
    yield create_case("Simplex", rv.Simplex(radius), PyProximal=pp.Simplex(size, radius))
    yield create_case("HalfSpace", rv.HalfSpace(y, offset), PyProximal=pp.HalfSpace(y.ravel(), offset))
    yield CatalogueCase("AffineSet", partial(_prepare_affine_set, x))
    yield create_case("Distance", rv.Distance(rv.Box(0, 1)), SCICO=sc.SetDistance(project_onto_unit_box))
    yield create_case(
        "SquaredDistance", rv.SquaredDistance(rv.Box(0, 1)), SCICO=sc.SquaredSetDistance(project_onto_unit_box)
    )
    yield create_case("SCAD", rv.SCAD(), PyProximal=pp.SCAD(1.0))
    yield create_case("LogSum", rv.LogSum(), PyProximal=pp.Log(np.log(2), 1.0))
    yield create_case("Fractional", rv.Fractional(), PyProximal=pp.Geman(0.5, 1.0))
    yield create_case("L21", rv.L21(), np.stack([x, y]), SCICO=sc.L21Norm(), PyProximal=pp.L21(2))
    yield CatalogueCase("Poisson", partial(_prepare_poisson, x, y))
    yield create_case(
        "Nuclear",
        rv.Nuclear(),
        _crop_to_matrix(x),
        3.0,
        SCICO=sc.NuclearNorm(),
        PyProximal=pp.Nuclear(_crop_to_matrix(x).shape),
    )
    yield create_case(
        "PSDCone", rv.PSDCone(), _create_symmetric_matrix(x), SigPy=sp.PsdProj(_create_symmetric_matrix(x).shape)
    )


def generate_cases_without_peers(x: np.ndarray) -> Iterator[CatalogueCase]:
    """Yield the functions that no peer implements."""
    y = abs(np.flip(x))
    groups = np.arange(x.size).reshape(x.shape) // 4
    builders: dict[str, Callable[[], rv.Function]] = {
        "LInf": rv.LInf,
        **{function_class.__name__: partial(function_class, groups) for function_class in (rv.GroupL2, rv.SparseGroup)},
        **{function_class.__name__: partial(function_class, y) for function_class in (rv.Linear, rv.Pinball)},
        **{
            function_class.__name__: partial(function_class, np.copysign(1, np.flip(x)))
            for function_class in (rv.Hinge, rv.Logistic)
        },
        "AtMost, of Huber": lambda: rv.AtMost(rv.Huber(), 0.01 * float(abs(x).sum())),
        "activation, tanh": partial(rv.activation, "tanh"),
    }
    profiles = rv.MCP, rv.Barron, rv.Cauchy, rv.GemanMcClure, rv.Welsch, rv.Lp, rv.LLp, rv.LogPower, rv.LogFractional
    builders |= {
        function_class.__name__: function_class
        for function_class in (*profiles, rv.SquaredFractional, rv.SquaredLogFractional)
    }
    builders["Admissible, of arctan"] = partial(rv.Admissible, np.arctan)
    for name, build in builders.items():
        yield CatalogueCase(name, lambda build=build: (partial(build().prox, x, STEP), {}))
    yield CatalogueCase("TV1D", lambda: (partial(rv.TV1D().prox, x.ravel(), STEP), {}))


def _prepare_total_variation(x: np.ndarray, function: rv.Function, has_peer: bool) -> Calls:
    """Give scikit-image the largest iteration count, in factors of 1.5, that does not reach Resolvent's objective."""
    from skimage.restoration import denoise_tv_chambolle

    def compute_objective(p: np.ndarray) -> float:
        return STEP * function(p.astype(float)) + rv.SquaredL2(x)(p.astype(float))

    call = partial(function.prox, x, STEP)
    iteration_count = 8
    if not has_peer or x.size > 10**6:
        return call, {}
    target_objective = compute_objective(call())
    run_peer = partial(denoise_tv_chambolle, x, STEP, 0)
    while iteration_count < 1000 and compute_objective(run_peer(iteration_count * 3 // 2)) > target_objective:
        iteration_count = iteration_count * 3 // 2
    return call, {"scikit-image": partial(run_peer, iteration_count)}


def generate_iterative_cases(x: np.ndarray) -> Iterator[CatalogueCase]:
    yield CatalogueCase("TV", partial(_prepare_total_variation, x, rv.TV(), True))
    yield CatalogueCase("HuberTV", partial(_prepare_total_variation, x, rv.HuberTV(delta=0.1), False))
