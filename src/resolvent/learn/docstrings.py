"""The numpydoc entries that the estimators have in common, and the decorator that inserts them."""

import inspect
from collections.abc import Callable
from string import Template

# The first line of an entry is its type. The default is taken from the signature.
_PARAMETERS = {
    "alpha": "float\nWeight of the penalty, at least 0.",
    "alphas": (
        "int or array_like\nThe alphas to compare, or their number. A number gives a geometric grid that starts at\n"
        "the smallest alpha for which the penalty of the solution is zero."
    ),
    "class_weight": 'dict or "balanced"\nFactor on the sample weights of each class, as in scikit-learn.',
    "copy_X": "bool\nAccepted for compatibility with scikit-learn. X is never modified.",
    "cv": "int, splitter or iterable\nCross-validation strategy, as in scikit-learn. None means five folds.",
    "eps": "float\nRatio of the smallest to the largest alpha, if `alphas` is a number.",
    "fit_intercept": "bool\nWhether to fit the intercept b, which is never penalised.",
    "gamma": 'float\nThe "mcp" and "scad" penalties are constant above ``gamma * alpha``.',
    "groups": (
        "int or array_like\nA group size (the last group takes the remaining columns), a list of sizes, a list of\n"
        "lists of column indices, or one label per column."
    ),
    "l1_ratio": "float\nFraction of the penalty that is the l1 norm, from 0 to 1.",
    "max_iter": "int\nMaximum number of outer iterations for one alpha.",
    "n_jobs": "int\nNumber of threads over which the folds are distributed. None means 1, and -1 all processors.",
    "penalty": (
        '{"l1", "mcp", "scad"} or Function\nFunction of each coefficient\'s magnitude, or of each group\'s norm. A\n'
        "concave function such as ``rv.LogSum(delta=0.1)`` is multiplied by alpha. With any value\n"
        'but "l1", the fit is a stationary point and not necessarily a global minimum.'
    ),
    "positive": "bool\nWhether to constrain the coefficients to be non-negative.",
    "precompute": "bool, str or array_like\nAccepted for compatibility with scikit-learn, and ignored.",
    "random_state": "int or RandomState\nAccepted for compatibility with scikit-learn. The solver is deterministic.",
    "selection": "str\nAccepted for compatibility with scikit-learn, and ignored.",
    "shape": "tuple of two ints\nIf set, each row of X is a flattened matrix of this shape, and so is `coef_`.",
    "tol": "float\nThe fit stops when `dual_gap_` is at most this fraction of the objective.",
    "verbose": "int\nVerbosity of the parallel loop over the folds.",
    "warm_start": "bool\nWhether `fit` starts from the `coef_` of the previous call.",
    "weights": (
        "array_like of shape (n_features,) or (n_groups,)\n"
        "Non-negative factor on the penalty of each feature or group. 0 leaves it unpenalised."
    ),
}
_CV_PARAMETERS = {"l1_ratio": "float or list of float\nFraction of the penalty that is the l1 norm, or the candidates."}
_ATTRIBUTES = {
    "coef_": "ndarray of shape (n_features,) or (n_targets, n_features)\nThe coefficients w, with the dtype of X.",
    "intercept_": "float or ndarray of shape (n_targets,)\nThe intercept b; 0 without `fit_intercept`.",
    "dual_gap_": (
        "float or ndarray of shape (n_targets,)\n"
        "Upper bound on the objective's distance from its minimum, in the objective's units. It is\n"
        "an estimate for a non-convex objective, and where no feasible dual point is available."
    ),
    "n_iter_": "int\nNumber of outer iterations.",
    "n_features_in_": "int\nNumber of columns of X.",
    "feature_names_in_": "ndarray of shape (n_features,)\nColumn names of X, if it was a data frame.",
}
_CV_ATTRIBUTES = {
    "alpha_": "float\nThe selected alpha.",
    "alphas_": "ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)\nThe compared alphas, in decreasing order.",
}


def _format_entry(name: str, entry: str, suffix: str = "") -> str:
    type_name, *description = entry.split("\n")
    return "\n    ".join([f"{name} : {type_name}{suffix}", *description])


def document_estimator[T: type](**entries: str) -> Callable[[T], T]:
    """Return a decorator that expands `$parameters` and `$attributes` in the docstring of an estimator class.

    `entries` add to or replace the common entries. Names that end in an underscore are fitted attributes.
    """

    def expand_docstring(cls: T) -> T:
        signature = inspect.signature(cls).parameters
        parameters = _PARAMETERS | entries
        attributes = dict(_ATTRIBUTES)
        if loss_attribute := getattr(cls, "_loss_attribute", None):
            parameters |= _CV_PARAMETERS
            attributes |= _CV_ATTRIBUTES
            attributes[loss_attribute] = (
                "ndarray of shape (n_alphas, n_folds) or (n_l1_ratios, n_alphas, n_folds)\n"
                "Mean loss on the held-out samples."
            )
            if "l1_ratio" in signature:
                attributes["l1_ratio_"] = "float\nThe selected `l1_ratio`."
        attributes |= {name: entry for name, entry in entries.items() if name.endswith("_")}
        sections = {
            "parameters": [
                _format_entry(name, parameters[name], f", default {parameter.default!r}")
                for name, parameter in signature.items()
            ],
            "attributes": [_format_entry(name, entry) for name, entry in attributes.items()],
        }
        template = Template(inspect.cleandoc(cls.__doc__ or ""))
        cls.__doc__ = template.substitute({name: "\n".join(lines) for name, lines in sections.items()})
        return cls

    return expand_docstring
