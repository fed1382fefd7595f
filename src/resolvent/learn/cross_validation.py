"""Selection of alpha and `l1_ratio` by the loss on held-out samples, along warm-started paths."""

import copy
import numbers
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import BaseCrossValidator, BaseShuffleSplit, check_cv
from sklearn.utils.parallel import Parallel, delayed

from resolvent.backend.dask_executor import Client, run_jobs
from resolvent.backend.types import ArrayLike, ScalarOrArray
from resolvent.learn.base import PenalisedModel, build_alpha_grid, generate_constructor, warn_first_failure
from resolvent.learn.solvers import stack_coefs
from resolvent.learn.training import MatrixLike, TrainingData, promote_local_matrix
from resolvent.schemes.working_set.design import Design

type Splitter = int | BaseCrossValidator | BaseShuffleSplit | Iterable[Any]
"""The argument `cv`: a number of folds, a scikit-learn splitter, or pairs of training and test indices."""

# The alphas of a fold are scored in batches of about this many coefficients or predictions.
_BATCH_ENTRIES = 2**18
# An accurate final fit costs little compared with the paths.
_REFIT_TOL = 1e-10


@generate_constructor
class CrossValidatedModel(PenalisedModel):
    eps: float = 1e-3
    alphas: int | ArrayLike = 100
    cv: Splitter | None = None
    verbose: int = 0
    n_jobs: int | None = None

    _compute_sample_losses: ClassVar[Any]
    _loss_attribute: ClassVar[str] = "mse_path_"

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ScalarOrArray | None = None,
        groups: ArrayLike | None = None,
        client: Client = None,
    ) -> Self:
        """Select alpha by cross-validation, and refit the model to all samples.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The training samples.
        y : array_like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array_like of shape (n_samples,), optional
            Non-negative weight of each sample, in the fits and in the held-out loss.
        groups : array_like of shape (n_samples,), optional
            Sample labels for a splitter that keeps samples with the same label in one fold.
        client : distributed.Client, optional
            A Dask client whose workers run the folds. Each worker receives one copy of the data.

        Returns
        -------
        Self
            The fitted estimator.

        Warns
        -----
        ConvergenceWarning
            If any fit does not reach `tol`.
        """
        data = self._validate_training_data(X, y, sample_weight)
        models = self._list_candidates()
        folds = self._split_folds(data, groups)
        is_count = isinstance(self.alphas, numbers.Integral)
        solvers = (model._create_path_solver(data, 1) if is_count else None for model in models)
        grids = np.array([build_alpha_grid(self.alphas, self.eps, solver) for solver in solvers])
        jobs = (partial(model._score_fold, grid, *fold) for model, grid in zip(models, grids) for fold in folds)
        if client is None or isinstance(data.X, Design):
            results = Parallel(self.n_jobs, prefer="threads", verbose=self.verbose)(delayed(job)(data) for job in jobs)
        else:
            results = run_jobs(client, jobs, data)
        warn_first_failure(failure for _, failures in results for failure in failures)
        losses = np.reshape([fold_losses for fold_losses, _ in results], (len(models), len(folds), -1)).mT
        model_index, alpha_index = np.unravel_index(losses.mean(2).argmin(), grids.shape)
        self.alpha_ = float(grids[model_index, alpha_index])
        self.alphas_ = grids if is_count and len(grids) > 1 else grids[0]
        setattr(self, self._loss_attribute, losses if len(models) > 1 else losses[0])
        if "l1_ratio" in vars(self):
            self.l1_ratio_ = vars(models[model_index])["l1_ratio"]
        final_solver = models[model_index]._create_path_solver(data, 1, preferred_tol=_REFIT_TOL)
        return self._set_fitted_attributes(final_solver.solve_alpha(self.alpha_), data)

    def _get_strata(self, data: TrainingData) -> np.ndarray:
        """Return the values that the splitter receives as y."""
        return data.y

    def _split_folds(self, data: TrainingData, groups: Any) -> list[tuple[np.ndarray, np.ndarray]]:
        strata = self._get_strata(data)
        splits = check_cv(self.cv, strata, classifier=is_classifier(self)).split(data.X, strata, groups)
        folds = [(train, test) for train, test in splits if data.sample_weight[test].any()]
        if not folds:
            raise ValueError("no fold has a held-out sample with a sample_weight above zero")
        return folds

    def _list_candidates(self) -> list[Self]:
        """Return one model for each value of `l1_ratio`."""
        ratios = vars(self).get("l1_ratio", 1.0)
        if not np.ndim(ratios):
            return [self]
        if not np.size(ratios):
            raise ValueError("l1_ratio is an empty list")
        return [copy.copy(self).set_params(l1_ratio=ratio) for ratio in np.ravel(ratios).tolist()]

    def _score_fold(
        self, alphas: np.ndarray, train: np.ndarray, test: np.ndarray, data: TrainingData
    ) -> tuple[list[float], list[str | None]]:
        """Return the held-out loss and the failure message of each alpha; a worker's warnings would be lost."""
        solutions = self._create_path_solver(data.select_rows(train), len(alphas), is_output=False).solve_path(alphas)
        test_data = data.select_rows(test)
        X = promote_local_matrix(test_data.X)
        n_features = data.X.shape[1]
        batch_size = 1 + _BATCH_ENTRIES // (max(n_features, len(test)) * solutions[0].values.shape[1])
        losses = []
        for first in range(0, len(alphas), batch_size):
            batch = solutions[first : first + batch_size]
            coefs = stack_coefs(batch, n_features).swapaxes(0, 1).reshape(n_features, -1)
            scores = (X @ coefs).T.reshape(len(batch), -1, len(test))
            scores += np.array([solution.intercept for solution in batch])[:, :, None]
            losses += (self._compute_sample_losses(scores, test_data) @ test_data.normalised_sample_weight).tolist()
        return losses, [solution.failure for solution in solutions]
