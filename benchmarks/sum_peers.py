"""The sums in PyProximal and SCICO: FISTA where it applies, and primal-dual iterations over a grid of step sizes."""

import numpy as np
import scipy.sparse as sparse
import scipy.sparse.linalg

from benchmarks.harness import Peer


def _estimate_norm(matrix):
    return 1.01 * scipy.sparse.linalg.svds(matrix, 1, tol=3e-2, return_singular_vectors=False, random_state=0)[0]


def _configure_solver(case, setting):
    """Return (direct_terms, composite_terms, norms, tau, sigma), or None if `setting` does not apply to `case`.

    Direct terms have no matrix. For FISTA, sigma is None.
    """
    direct_terms, composite_terms = (
        [term for term in case.terms if (term.matrix is None) == is_direct] for is_direct in (True, False)
    )
    norms = [_estimate_norm(term.matrix) for term in composite_terms]
    if setting == "fista":
        return (
            (direct_terms, composite_terms, [1.0], 1 / norms[0] ** 2, None)
            if [term.kind for term in composite_terms] == ["squares"]
            else None
        )
    # The grid is centred on ‖x‖/‖v‖, estimated from the known solution. Every operator is scaled to norm 1.
    solution_norm = np.linalg.norm(case.solution)
    stack_norm = np.sqrt(len(composite_terms))
    output_norm = np.sqrt(
        sum(np.linalg.norm(term.matrix @ case.solution / norm) ** 2 for term, norm in zip(composite_terms, norms))
    )
    tau = setting * solution_norm * output_norm / case.compute_objective(case.solution) / stack_norm
    return direct_terms, composite_terms, norms, tau, 1 / (tau * stack_norm**2)


def _compute_poisson_prox(xp, v, step, counts):
    return (v - step + xp.sqrt((v - step) ** 2 + 4 * step * counts)) / 2


def _prepare_pyproximal(case, setting):
    import pylops
    import pyproximal as pp

    if not (configuration := _configure_solver(case, setting)):
        return None
    direct_terms, composite_terms, norms, tau, sigma = configuration

    class CustomProx(pp.ProxOperator):
        """Wraps a prox that PyProximal lacks, or a rescaled PyProximal prox. The solvers do not use the value."""

        def __init__(self, prox):
            super().__init__(None, False)
            self.prox = prox

        def __call__(self, x):
            return 0.0

    def create_function(term, scale=1.0):
        w = term.weight
        data = term.data
        size = term.size or term.matrix.shape[0]
        prox = {
            "squares": lambda: pp.L2(b=data + np.zeros(size), sigma=w).prox,
            "l1": lambda: pp.L1(w, data + np.zeros(size) if np.ndim(data) else None).prox,
            "groups": lambda: pp.L21(data, w).prox,
            "nuclear": lambda: pp.Nuclear((data, size // data), w).prox,
            "positive": lambda: pp.Box(0).prox,
            "equal": lambda: lambda v, t: data,
            "zero": lambda: lambda v, t: v,
            "hinge": lambda: lambda v, t: v + np.clip(1 - v, 0, t),
            "poisson": lambda: lambda v, t: _compute_poisson_prox(np, v, t, data),
        }[term.kind]()
        return CustomProx(prox if scale == 1 else lambda v, t: prox(scale * v, t * scale**2) / scale)

    def stack_functions(functions, sizes):
        return functions[0] if len(sizes) == 1 else pp.VStack(functions, nn=sizes)

    g = stack_functions([create_function(term) for term in direct_terms], [term.size for term in direct_terms])
    x0 = 0 * case.solution
    matrices = [pylops.MatrixMult(term.matrix / norm) for term, norm in zip(composite_terms, norms)]
    if sigma is None:
        smooth = pp.L2(Op=matrices[0], b=composite_terms[0].data)
        return lambda iteration_count: pp.optimization.primal.ProximalGradient(
            smooth, g, x0, tau=tau, niter=iteration_count, acceleration="fista"
        )
    h = stack_functions(
        [create_function(*term_and_norm) for term_and_norm in zip(composite_terms, norms)],
        [matrix.shape[0] for matrix in matrices],
    )
    stack = pylops.VStack(matrices) if len(matrices) > 1 else matrices[0]
    return lambda iteration_count: pp.optimization.primaldual.PrimalDual(
        g, h, stack, x0, tau, sigma, niter=iteration_count
    )


def _prepare_scico(case, setting):
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp
    from scico import functional as fn
    from scico import linop, loss
    from scico.optimize import PDHG, AcceleratedPGM

    if not (configuration := _configure_solver(case, setting)):
        return None
    direct_terms, composite_terms, norms, tau, sigma = configuration

    def prox(term, v, t):
        w = term.weight * t
        data = term.data
        return {
            "squares": lambda: data + fn.SquaredL2Norm().prox(v - data, w / 2),
            "l1": lambda: data + fn.L1Norm().prox(v - data, w),
            "groups": lambda: fn.L21Norm().prox(v.reshape(data, -1), w).ravel(),
            "nuclear": lambda: fn.NuclearNorm().prox(v.reshape(data, -1), w).ravel(),
            "positive": lambda: fn.NonNegativeIndicator().prox(v),
            "equal": lambda: data + 0 * v,
            "zero": lambda: v,
            "hinge": lambda: v + jnp.clip(1 - v, 0, t),
            "poisson": lambda: _compute_poisson_prox(jnp, v, t, data),
        }[term.kind]()

    class SeparableSum(fn.Functional):
        has_eval = False
        has_prox = True

        def __init__(self, terms, scales):
            split_indices = np.cumsum([term.size or term.matrix.shape[0] for term in terms])[:-1]

            def apply_proxes(v, lam=1.0, **options):
                blocks = zip(terms, scales, jnp.split(v, split_indices))
                return jnp.concatenate([prox(term, s * block, lam * s**2) / s for term, s, block in blocks])

            self.prox = jax.jit(apply_proxes)

    def create_matvec(matrix):
        """Store a sparse matrix as rows of equal length, because XLA runs a gather much faster than a scatter."""
        if not sparse.issparse(matrix):
            return jnp.array(matrix).__matmul__
        matrix = sparse.csr_array(matrix)
        matrix.eliminate_zeros()
        indices = matrix.indptr[:-1] + np.arange(np.diff(matrix.indptr).max())[:, None]
        is_stored = indices < matrix.indptr[1:]
        indices = np.minimum(indices, matrix.nnz - 1)
        values = jnp.array(matrix.data[indices] * is_stored)
        columns = jnp.array(matrix.indices[indices])
        return lambda x: (values * x[columns]).sum(axis=0)

    matrices = [term.matrix / norm for term, norm in zip(composite_terms, norms)]
    forward = [create_matvec(m) for m in matrices]
    backward = [create_matvec(m.T) for m in matrices]
    ends = np.cumsum([matrix.shape[0] for matrix in matrices])
    C = linop.LinearOperator(
        case.solution.shape,
        (int(ends[-1]),),
        eval_fn=lambda x: jnp.concatenate([apply(x) for apply in forward]),
        adj_fn=lambda v: sum(apply(block) for apply, block in zip(backward, jnp.split(v, ends[:-1]))),
        input_dtype=np.float64,
        output_dtype=np.float64,
        jit=True,
    )
    g = SeparableSum(direct_terms, [1.0] * len(direct_terms))
    x0 = jnp.zeros(case.solution.shape)
    if sigma is None:
        solver = AcceleratedPGM(loss.SquaredL2Loss(jnp.array(composite_terms[0].data), C), g, 1 / tau, x0)
    else:
        solver = PDHG(g, SeparableSum(composite_terms, norms), C, tau, sigma, x0=x0)
    initial_state = dict(vars(solver))

    def run(iteration_count):
        vars(solver).update(initial_state)
        for _ in range(iteration_count):
            solver.step()
        return solver.x.block_until_ready()

    return run


SETTINGS = "fista", 1, 0.25, 4, 0.06, 16, 0.015
PEERS = [Peer("PyProximal", _prepare_pyproximal, SETTINGS), Peer("SCICO", _prepare_scico, SETTINGS)]
