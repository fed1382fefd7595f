"""Logistic regression with an l1 or elastic-net penalty."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Literal

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from resolvent.learn.base import FixedAlphaModel, generate_constructor
from resolvent.learn.cross_validation import CrossValidatedModel
from resolvent.learn.docstrings import document_estimator
from resolvent.learn.solvers import PathSolver, SolverOptions
from resolvent.learn.sparse import SparsePenaltyMixin
from resolvent.learn.training import MatrixLike, TrainingData, validate_training_data
from resolvent.schemes.working_set.datafits import LogisticDatafit
from resolvent.schemes.working_set.design import Design

_document_classifier = document_estimator(
    coef_="ndarray of shape (1, n_features) or (n_classes, n_features)\nThe coefficients w, with the dtype of X.",
    intercept_="ndarray of shape (1,) or (n_classes,)\nThe intercepts b; 0 without `fit_intercept`.",
    classes_="ndarray of shape (n_classes,)\nThe sorted class labels.",
)


def _compute_log_probabilities(scores: np.ndarray) -> np.ndarray:
    """Convert one-versus-rest scores along axis 1 to the log-probabilities of the classes."""
    if scores.shape[1] == 1:
        return log_expit(np.hstack([-scores, scores]))
    return log_softmax(log_expit(scores), axis=1)


@generate_constructor
class _LogisticClassifier(ClassifierMixin, SparsePenaltyMixin):
    l1_ratio: float | Sequence[float] | np.ndarray = 1.0
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None

    _multi_output = False

    def _validate_training_data(self, X: Any, y: Any, sample_weight: Any) -> TrainingData:
        """Set `classes_`, and return the data with y encoded as ±1, in one column per binary problem."""
        X, y, weights = validate_training_data(self, X, y, sample_weight, multi_output=False, y_numeric=False)
        if y.dtype.kind not in "fi" or (y != np.round(y)).any():
            check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError(f"y holds only one class, {self.classes_[0]}; classification needs at least 2")
        if self.class_weight is not None:
            factors = compute_class_weight(self.class_weight, classes=self.classes_, y=y, sample_weight=weights)
            weights = weights * factors[np.searchsorted(self.classes_, y)]
        positive_classes = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        return TrainingData(X, np.where(y[:, None] == positive_classes, 1.0, -1.0), weights)

    def _create_solver(
        self, design: Design, data: TrainingData, targets: np.ndarray, options: SolverOptions, initial_coefs: Any
    ) -> PathSolver:
        weights = data.normalised_sample_weight
        labels = targets[0]
        if self.fit_intercept and not (weights[labels > 0].any() and weights[labels < 0].any()):
            raise ValueError(
                "a class has no sample, or none with a weight above zero, in the data or in a training fold"
            )
        datafit = LogisticDatafit(design, labels, weights, bool(self.fit_intercept))
        return self._create_block_solver(datafit, options, initial_coefs)

    def _has_vector_coef(self, data: TrainingData) -> bool:
        return False

    def _get_strata(self, data: TrainingData) -> np.ndarray:
        """Return the index in `classes_` of each sample."""
        return data.y.argmax(1) if data.y.shape[1] > 1 else (data.y[:, 0] > 0).astype(int)

    def _compute_sample_losses(self, scores: np.ndarray, data: TrainingData) -> np.ndarray:
        return -_compute_log_probabilities(scores)[:, self._get_strata(data), np.arange(len(data.y))]

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Compute the log-odds of each class against the rest.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            The scores. With two classes, a positive score predicts ``classes_[1]``.
        """
        scores = self._compute_scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Predict the most probable class.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def predict_log_proba(self, X: MatrixLike) -> np.ndarray:
        """Compute the natural logarithm of `predict_proba`.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The log-probabilities, in the order of `classes_`.
        """
        return _compute_log_probabilities(self._compute_scores(X))

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Compute the probability of each class.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The one-versus-rest probabilities, normalised to sum to 1, in the order of `classes_`.
        """
        return np.exp(self.predict_log_proba(X))


@_document_classifier
@generate_constructor
class SparseLogisticRegression(_LogisticClassifier, FixedAlphaModel):
    """Logistic regression with an l1 or elastic-net penalty.

    Minimises the mean of ln(1 + exp(−y·(x·w + b))) plus alpha·(l1_ratio·‖w‖₁ + (1 − l1_ratio)·‖w‖²/2), for labels
    y = ±1. With more than two classes, each class is fitted against the rest.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    References
    ----------
    J. Friedman, T. Hastie and R. Tibshirani, "Regularization paths for generalized linear models via
    coordinate descent", Journal of Statistical Software 33(1), 2010.

    Examples
    --------
    >>> model = SparseLogisticRegression().fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
    >>> model.predict([[0.5], [2.5]]).tolist()
    ['a', 'b']
    """

    alpha: float = field(default=0.01, kw_only=False)


@_document_classifier
@generate_constructor
class SparseLogisticRegressionCV(_LogisticClassifier, CrossValidatedModel):
    """`SparseLogisticRegression` with alpha and `l1_ratio` selected by the cross-validated log loss.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $attributes

    Examples
    --------
    >>> SparseLogisticRegressionCV(alphas=[0.1, 10.0], cv=2).fit([[0], [1], [5], [6]], [0, 0, 1, 1]).alpha_
    0.1
    """

    _loss_attribute = "loss_path_"
