"""Formulations of a sum for ADMM: the quadratic terms of the x-step, its least-squares solver, and the splits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from resolvent.backend.arrays import Array, Window, copy, pad_edges
from resolvent.functions.calculus.composition import as_quadratic_term
from resolvent.functions.calculus.restriction import BoundaryConstraint, Restricted
from resolvent.functions.constraints.sets import Box
from resolvent.functions.function import Term
from resolvent.functions.prox_solvers.splitting import as_function, gather_proximable_terms
from resolvent.linalg.cholesky import FactorisedLeastSquares
from resolvent.linalg.conjugate_gradients import IterativeLeastSquares
from resolvent.linalg.least_squares import LeastSquares
from resolvent.linalg.majorised import MajorisedLeastSquares
from resolvent.linalg.periodic_embedding import PeriodicEmbedding, embed_periodically
from resolvent.linalg.spectral import SpectralLeastSquares
from resolvent.operators.diagonal import Identity
from resolvent.schemes.scheme import Problem

# Up to this number of unknowns, an exact x-step by a factorisation is cheaper than a linearised one.
_MAX_FACTORISED_SIZE = 1000


@dataclass(frozen=True)
class Formulation:
    """The assignment of the terms of a problem to the x-step and to the splits of ADMM."""

    quadratic_indices: list[int]
    """The indices, in the problem, of the quadratic terms that the x-step minimises directly."""
    splits: list[Term]
    """The terms h∘L that have an auxiliary variable y = Lx."""
    system: LeastSquares
    """The solver of the x-step."""
    x0: Array
    """The initial point, on the domain of the x-step."""
    output_split_index: int | None
    """The index of the split whose prox output is reported as the solution, if any."""
    window: Window | None = None
    """The slices that select the unknown, if the domain of the x-step is larger."""
    split_sources: dict[int, tuple[Term, Window]] = field(default_factory=dict)
    """For each index of a split with an embedded operator: the problem's term and the window of its outputs."""

    def crop_to_window(self, x: Array) -> Array:
        return x if self.window is None else copy(x[self.window])


def _build_formulation(
    terms: Sequence[Term], x0: Array, solver: type[LeastSquares], window: Window | None = None
) -> Formulation | None:
    """Return the formulation whose x-step uses `solver`, or None if `solver` does not support the operators."""
    quadratics = {
        index: quadratic
        for index, term in enumerate(terms)
        if solver.accepts_fixed_term(term.operator) and (quadratic := as_quadratic_term(term, x0))
    }
    others = [term for index, term in enumerate(terms) if index not in quadratics]
    joint, separate = gather_proximable_terms([term for term in others if term.is_direct])
    splits = [term for term in others if not term.is_direct] + separate
    # Without any split, an unbounded `Box` makes ADMM the proximal point method.
    if joint or not splits:
        splits.append(Term(joint or Box(), Identity(x0.shape)))
    system = solver.try_create(list(quadratics.values()), [term.operator for term in splits], x0)
    if not system:
        return None
    is_joint_output = joint and not (isinstance(joint, BoundaryConstraint) or joint.has_grad)
    return Formulation(list(quadratics), splits, system, x0, len(splits) - 1 if is_joint_output else None, window)


def _embed_terms(terms: Sequence[Term], embedding: PeriodicEmbedding) -> list[Term] | None:
    """Return `terms` on the periodic domain, or None if a function cannot be restricted to its original outputs."""
    embedded_terms = []
    for term, embedded in zip(terms, embedding.operators):
        function = term.function
        has_same_outputs = embedded.operator.output_shape == term.operator.output_shape and embedded.mask is None
        # Uniform bounds can also apply to the padding, unless a boundary condition determines it.
        is_uniform_bound = term.is_direct and function.is_constraint and function.separable and function.shape is None
        if not (has_same_outputs or (is_uniform_bound and embedding.extension is None)):
            if not Restricted.can_restrict(function, embedded):
                return None
            function = Restricted(function, embedded)
        embedded_terms.append(Term(function, embedded.operator))
    if embedding.extension:
        embedded_terms.append(Term(BoundaryConstraint(embedding.extension), Identity(embedding.domain)))
    return embedded_terms


def _absorb_orthogonal_operator(term: Term, x0: Array) -> Term:
    """Move an orthogonal operator into the function of `term`, whose prox remains direct."""
    is_orthogonal = term.operator.frame_scale and term.operator.gram_scale and not term.is_direct
    return Term(as_function(term), Identity(x0.shape)) if is_orthogonal else term


def _try_linearised_formulation(problem: Problem) -> Formulation | None:
    """Return the linearised formulation, or None if a factorisation or another method is expected to be faster."""
    # FISTA is faster on least squares plus one prox, unless a frequency-dependent bound can precondition the x-step.
    has_spectral_bound = any(term.operator.envelope_axes for term in problem.terms)
    is_least_squares = all(as_quadratic_term(term, problem.x0) for term in problem.terms)
    if (
        problem.size <= _MAX_FACTORISED_SIZE
        or is_least_squares
        or not (has_spectral_bound or problem.splitting.composite)
    ):
        return None
    return build_linearised_formulation(problem)


def build_spectral_formulation(problem: Problem) -> Formulation | None:
    """Return a formulation whose x-step uses fast transforms, or None.

    It tries the domain of the unknown, then a periodic domain that contains it, and then a linearised x-step.
    """
    if formulation := _build_formulation(problem.terms, problem.x0, SpectralLeastSquares):
        return formulation
    absorbed = [_absorb_orthogonal_operator(term, problem.x0) for term in problem.terms]
    embedding = embed_periodically([term.operator for term in absorbed])
    terms = embedding and _embed_terms(absorbed, embedding)
    if not (embedding and terms):
        return _try_linearised_formulation(problem)
    if embedding.domain == problem.x0.shape:
        return _add_split_sources(
            _build_formulation(terms, problem.x0, SpectralLeastSquares), problem, terms, embedding
        )
    margins = [
        (axis_slice.start, size - axis_slice.stop) for axis_slice, size in zip(embedding.window, embedding.domain)
    ]
    x0 = embedding.extension(problem.x0) if embedding.extension else pad_edges(problem.x0, margins)
    return _add_split_sources(
        _build_formulation(terms, x0, SpectralLeastSquares, embedding.window), problem, terms, embedding
    )


def _add_split_sources(
    formulation: Formulation | None, problem: Problem, embedded_terms: Sequence[Term], embedding: PeriodicEmbedding
) -> Formulation | None:
    """Record which term of `problem` each split with an embedded operator comes from."""
    if formulation is None:
        return None
    sources = {
        formulation.splits.index(embedded_term): (term, operator.window)
        for term, embedded_term, operator in zip(problem.terms, embedded_terms, embedding.operators)
        if not embedded_term.is_direct and embedded_term in formulation.splits
    }
    return replace(formulation, split_sources=sources)


def build_linearised_formulation(problem: Problem) -> Formulation | None:
    """Return a formulation whose x-step minimises a quadratic majorant, or None."""
    return _build_formulation(problem.terms, problem.x0, MajorisedLeastSquares)


def build_factorised_formulation(problem: Problem) -> Formulation | None:
    """Return a formulation whose x-step uses a Cholesky factorisation, or None."""
    return _build_formulation(problem.terms, problem.x0, FactorisedLeastSquares)


def build_iterative_formulation(problem: Problem) -> Formulation:
    """Return a formulation whose x-step uses conjugate gradients, which support every operator."""
    formulation = _build_formulation(problem.terms, problem.x0, IterativeLeastSquares)
    assert formulation is not None
    return formulation
