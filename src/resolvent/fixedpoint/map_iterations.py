"""Iterations of a user's map: exact, inexact, or on random blocks of coordinates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from resolvent.backend.arrays import Array, copy
from resolvent.backend.validation import as_float
from resolvent.backend.vectors import add_scaled, norm
from resolvent.fixedpoint.bounds import get_weakest_provenance
from resolvent.fixedpoint.iteration import Assessment, Iteration, State, Step
from resolvent.fixedpoint.maps import Map
from resolvent.fixedpoint.relaxation import Relaxation


class MapIteration(Iteration):
    """z ← Tz. The reported solution is Tz, which lies in the range of T even if z is over-relaxed."""

    assessment_cost = 1.0
    first_check_step = 2

    def __init__(self, T: Map, x0: Array) -> None:
        self.map = T
        self._x0 = x0
        self.averaged = T.averaged
        self.contraction = T.lipschitz if T.lipschitz and T.lipschitz.value < 1 else None
        self.name = "krasnoselskii-mann" if T.averaged and not self.contraction else "picard"
        self.basis = (self.contraction or T.averaged).basis if T.averaged else "estimated"
        self.preferred_relaxation = 0.5 if T.averaged and T.averaged.value == 1 else 1.0

    def create_initial_state(self) -> State:
        return (copy(self._x0),)

    def apply_map(self, x: Array) -> Array:
        # The argument is copied because a user's map may modify it in place.
        Tx = as_float(self.map(copy(x)), "the map's result")
        if Tx.shape != x.shape:
            raise ValueError(f"the map turns shape {tuple(x.shape)} into {tuple(Tx.shape)}, so it has no fixed point")
        return Tx

    def assess(self, x: Array, Tx: Array) -> Assessment:
        return Assessment(Tx, residual=norm(Tx - x), size=norm(Tx))

    def step(self, z: State, assess: bool) -> Step:
        Tx = self.apply_map(z[0])
        return (Tx,), self.assess(z[0], Tx) if assess else None

    def describe(self) -> list[str]:
        if self.contraction:
            return [f"The map is a contraction, with factor {self.contraction}."]
        if self.averaged:
            return [f"The map is averaged, with α = {self.averaged}."]
        return ["Nothing shows that the map converges."]


@dataclass(frozen=True)
class Inexact:
    """An inexact evaluation of a map T, for the `errors` argument of `fixed_point`.

    The iteration converges almost surely if T is averaged and Σ λₙ·size(n) is finite, where λₙ is the relaxation.
    The exact map is evaluated only for stopping tests.

    Parameters
    ----------
    apply : callable
        `apply(x, n)` returns T(x) plus an error, at iteration n = 0, 1, ...
    size : callable
        `size(n)` bounds the root mean square norm of the error at iteration n.

    Examples
    --------
    >>> import resolvent as rv
    >>> T = rv.Map(lambda x: x / 2 + 1, lipschitz=0.5)
    >>> errors = rv.Inexact(lambda x, n: T(x) + 0.5**n, lambda n: 0.5**n)
    >>> rv.fixed_point(T, [0.0], errors=errors).x.round(6)
    array([2.])
    """

    apply: Callable[[Array, int], Array]
    size: Callable[[int], float]


class InexactIteration(MapIteration):
    """Steps with an `Inexact` evaluation of the map, and assesses with the exact map."""

    assessment_cost = 4.0

    def __init__(self, T: Map, x0: Array, errors: Inexact, relaxation: Relaxation | None) -> None:
        super().__init__(T, x0)
        if T.averaged is None:
            raise ValueError("errors are tolerated only by an averaged map: declare rv.Map(fn, averaged=...)")
        # Between n = 10³ and n = 10⁶, the errors must decay at least like n^(−1.01).
        early_error, late_error = (
            (relaxation(n) if callable(relaxation) else 1.0) * errors.size(n) for n in (10**3, 10**6)
        )
        if late_error > early_error * 1e-3**1.01:
            raise ValueError(
                "relaxation times error size must fall faster than 1/n for the errors to be summable; "
                "noise of constant variance, as from mini-batches of one size, does not qualify"
            )
        self.name = "inexact " + self.name
        self.basis = get_weakest_provenance(self.basis, "declared")
        self._errors = errors
        self._step_count = 0

    def step(self, z: State, assess: bool) -> Step:
        assessment = self.assess(z[0], self.apply_map(z[0])) if assess else None
        inexact_value = self._errors.apply(copy(z[0]), self._step_count)
        self._step_count += 1
        return (as_float(inexact_value, "the inexact map's result"),), assessment

    @property
    def parameters(self) -> tuple[float, ...]:
        return (self._step_count,)

    def restore_parameters(self, parameters: tuple[float, ...]) -> None:
        self._step_count = int(parameters[0])


@dataclass(frozen=True)
class RandomBlocks:
    """Random block-coordinate updates, for the `blocks` argument of `fixed_point`.

    Every step updates each block independently with its probability. The iteration converges almost surely if the map
    T is averaged in the Euclidean norm. The full map is evaluated only for stopping tests.

    Parameters
    ----------
    blocks : sequence
        NumPy indices, such as slices or lists, that partition the entries of x.
    apply : callable
        `apply(x, i)` returns `T(x)[blocks[i]]`, and need not compute the other blocks.
    probability : float or sequence of float, default 0.5
        Probability in (0, 1] of updating a block, for all blocks or per block.
    seed : int, default 0
        Seed of the random selection.

    References
    ----------
    P. L. Combettes and J.-C. Pesquet, "Stochastic quasi-Fejér block-coordinate fixed point iterations with random
    sweeping", SIAM Journal on Optimization 25(2), 2015.

    Examples
    --------
    >>> import resolvent as rv
    >>> T = rv.Map(lambda x: x / 2 + 1, lipschitz=0.5)
    >>> blocks = rv.RandomBlocks([[0], [1]], lambda x, i: x[[i]] / 2 + 1)
    >>> rv.fixed_point(T, [0.0, 0.0], blocks=blocks).x.round(6)
    array([2., 2.])
    """

    blocks: Sequence[Any]
    apply: Callable[[Array, int], Array]
    probability: float | Sequence[float] = 0.5
    seed: int = 0


class BlockIteration(MapIteration):
    """Updates the `RandomBlocks` in place, and assesses with the full map."""

    overwrites_state = True

    def __init__(self, T: Map, x0: Array, random_blocks: RandomBlocks, relaxation: Relaxation | None) -> None:
        super().__init__(T, x0)
        if T.averaged is None:
            raise ValueError("random blocks need an averaged map: declare rv.Map(fn, averaged=...)")
        if T.metric is not None:
            raise ValueError(
                "random blocks need a map that is averaged in a block-diagonal metric, but this metric couples the "
                "primal and dual blocks, so the iteration can diverge. "
                "Use the map of douglas-rachford or forward-backward"
            )
        if callable(relaxation):
            raise ValueError("random blocks need a constant relaxation, which stays away from 0 and 1/α")
        self._probabilities = np.zeros(len(random_blocks.blocks)) + np.asarray(random_blocks.probability, float)
        for index, probability in enumerate(self._probabilities):
            if not 0 < probability <= 1:
                raise ValueError(
                    f"probability must be in (0, 1] for every block, got probability[{index}]={probability:g}"
                )
        cover_counts = np.zeros(x0.shape, int)
        for block in random_blocks.blocks:
            cover_counts[block] += 1
        if np.any(cover_counts != 1):
            raise ValueError(
                f"blocks must cover every entry of x0 exactly once, but {np.count_nonzero(cover_counts == 0)} "
                f"entries are in no block and {np.count_nonzero(cover_counts > 1)} are in several"
            )
        self.name = "random-block " + self.name
        self._random_blocks = random_blocks
        self._generator = np.random.default_rng(random_blocks.seed)
        self.assessment_cost = 4 / float(self._probabilities.mean())
        self.first_check_step = math.ceil(self.assessment_cost)

    def step(self, z: State, assess: bool) -> Step:
        return self.step_with_relaxation(z, assess, 1.0)

    def step_with_relaxation(self, z: State, assess: bool, factor: float) -> Step:
        (x,) = z
        blocks = self._random_blocks.blocks
        assessment = self.assess(x, self.apply_map(x)) if assess else None
        active = np.flatnonzero(self._generator.random(len(blocks)) < self._probabilities).tolist()
        # All active blocks are evaluated at the same x before any is overwritten.
        updates = [copy(self._random_blocks.apply(x, index)) for index in active]
        for index, update in zip(active, updates):
            x[blocks[index]] = add_scaled(1 - factor, x[blocks[index]], factor, update)
        return z, assessment
