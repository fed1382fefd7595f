"""The target and the method of a sparsification."""

import math
import operator
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from resolvent.backend.validation import as_positive

SolverName = Literal["gram", "graph", "subgradient"]
_DEFAULT_SPARSITY = 0.9


class SparsityTarget(NamedTuple):
    """The tolerance `eta` or, if that is None, the fraction `sparsity`. The field names are checkpoint keys."""

    sparsity: float
    eta: float | None

    @classmethod
    def from_options(cls, sparsity: float | None, eta: float | None) -> "SparsityTarget":
        if eta is not None:
            if sparsity is not None:
                raise ValueError(f"pass sparsity or eta, not both; got sparsity={sparsity!r} and eta={eta!r}")
            return cls(0.0, as_positive(eta, "eta"))
        fraction = as_positive(_DEFAULT_SPARSITY if sparsity is None else sparsity, "sparsity", or_zero=True)
        if fraction >= 1:
            raise ValueError(f"sparsity must be a fraction below 1, such as 0.9, got {fraction:g}")
        return cls(fraction, None)

    def count_nonzeros(self, weight_count: int) -> int:
        """Return how many of `weight_count` weights may be nonzero."""
        return math.floor(round((1 - self.sparsity) * weight_count, 6))


@dataclass(frozen=True)
class Recipe:
    """The algorithm with which each layer is sparsified.

    Pass it as the `method` of `sparsify` or `sparsify_layer`. The defaults are those of `method="auto"`.

    Parameters
    ----------
    solver : {"gram", "graph", "subgradient"}, default "gram"
        "subgradient" is the published solver, and "graph" is a faster one for the same problem, which has one
        constraint per mini-batch. "gram" pools the mini-batches and iterates on the Gram matrix of the inputs.
    reweightings : int, default 8
        Number of times that the l1 norm is reweighted by the last solution, to approximate the number of nonzeros.
    refit : bool, default True
        Whether the nonzero weights are fitted again without the penalty.
    sequential : bool, default True
        Whether each layer's inputs are computed with the earlier layers already sparsified, so that it can compensate
        for their errors.
    rows : int, default 65536
        Number of input vectors to which a layer is fitted. A convolution has one per output pixel and sample.
    tol : float, default 0.01
        For "graph" and "subgradient": tolerance on the relative error of the l1 norm and on the relative violation.
    max_iter : int, default 500
        For "graph" and "subgradient": maximum number of Douglas-Rachford steps per solve.
    projection_steps : int, default 100
        For "subgradient": maximum number of mini-batches that one projection processes.

    Examples
    --------
    >>> import torch
    >>> import resolvent as rv
    >>> recipe = rv.nn.Recipe(reweightings=4, sequential=False)
    >>> sparse = rv.nn.sparsify(torch.nn.Linear(8, 4), [torch.randn(64, 8)], 0.75, method=recipe)
    >>> int(sparse.weight.count_nonzero())
    8
    """

    solver: SolverName = "gram"
    reweightings: int = 8
    refit: bool = True
    sequential: bool = True
    rows: int = 2**16
    tol: float = 1e-2
    max_iter: int = 500
    projection_steps: int = 100

    def __post_init__(self) -> None:
        if self.solver not in get_args(SolverName):
            raise ValueError(f"solver must be one of {', '.join(get_args(SolverName))}, got {self.solver!r}")
        as_positive(self.tol, "tol")
        for name, minimum in ("reweightings", 0), ("rows", 1), ("max_iter", 1), ("projection_steps", 1):
            if operator.index(getattr(self, name)) < minimum:
                raise ValueError(f"{name} must be at least {minimum}, got {getattr(self, name)}")


METHODS = {
    "auto": Recipe(),
    "convex": Recipe("graph", reweightings=0, refit=False, sequential=False, rows=2**13),
    "sis": Recipe("subgradient", reweightings=0, refit=False, sequential=False, rows=2**13, max_iter=200),
}


def as_recipe(method: str | Recipe) -> Recipe:
    if isinstance(method, Recipe):
        return method
    if not isinstance(method, str) or method.lower() not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)} or an rv.nn.Recipe, got {method!r}")
    return METHODS[method.lower()]
