"""Fitted convergence rates of regularised solutions, and l2 against l1 regularisation in spike deconvolution.

The theoretical rates are worst cases, so the spectrum spans many decades, and each error is the maximum over the
directions of the source and the noise. Run it to print the slopes and write rates.png.
"""

import numpy as np
from matplotlib.figure import Figure

import resolvent as rv

SINGULAR_VALUES = np.geomspace(1, 1e-6, 400)


def compute_tikhonov_errors(noise):
    """Return the worst-case errors of the solution and of the predicted data, at weight = ‖w‖/‖z‖.

    The ground truth is A*z and the noise is w. The maximum is over z and w along each singular vector.
    """
    A = rv.as_operator(np.diag(SINGULAR_VALUES))
    bias = abs(rv.tikhonov(A, SINGULAR_VALUES**2, noise).x - SINGULAR_VALUES)
    noise_error = abs(rv.tikhonov(A, np.full(len(SINGULAR_VALUES), noise), noise).x)
    return bias.max() + noise_error.max(), (SINGULAR_VALUES * bias).max() + (SINGULAR_VALUES * noise_error).max()


def compute_ridge_errors(n_samples, rng, draw_count=20):
    """Return the worst-case errors of the coefficients and of the predictions, at alpha = n^-½ on the mean loss.

    The true coefficients of target j are C^½z, where C is the covariance and z is the j-th unit vector.
    """
    feature_scales = np.geomspace(1, 1e-3, 25)
    squared_errors = np.zeros((2, 25))
    for _ in range(draw_count):
        X = rng.normal(size=(n_samples, 25)) * feature_scales
        Y = X * feature_scales + 0.3 * rng.normal(size=(n_samples, 25))
        errors = rv.learn.Ridge(n_samples**0.5, fit_intercept=False).fit(X, Y).coef_ - np.diag(feature_scales)
        squared_errors += (errors**2).sum(1), ((errors * feature_scales) ** 2).sum(1)
    return np.sqrt(squared_errors.max(1) / draw_count)


def compute_l1_error(noise):
    """Return the error of the lasso on a 6-sparse vector, with `noise` as both the noise norm and the weight."""
    rng = np.random.default_rng(0)
    A = rng.normal(size=(80, 200)) / 80**0.5
    truth = np.pad(rng.normal(size=6), (0, 194))
    direction = rng.normal(size=80)
    y = A @ truth + noise * direction / np.linalg.norm(direction)
    return np.linalg.norm(rv.solve(rv.SquaredL2(y) @ A + noise * rv.L1(), tol=1e-9).x - truth)


def deconvolve_spikes():
    """Return a spike train and its l2 and l1 deconvolutions."""
    rng = np.random.default_rng(1)
    truth = np.zeros(400)
    truth[30:380:42] = rng.choice([-1, 1], 9) * rng.uniform(0.5, 1, 9)
    A = rv.Convolution(np.exp(-(np.arange(-15, 16) ** 2) / 18), truth.shape, boundary="periodic")
    y = A(truth) + 0.01 * rng.normal(size=400)
    return truth, rv.tikhonov(A, y).x, rv.solve(rv.SquaredL2(y) @ A + 0.06 * rv.L1(), method="newton").x


def main(output_path="rates.png"):
    noise_levels = np.geomspace(1e-7, 1e-2, 6)
    sample_counts = 4 ** np.arange(4, 8)
    rng = np.random.default_rng(0)
    tikhonov = np.transpose([compute_tikhonov_errors(n) for n in noise_levels])
    ridge = np.transpose([compute_ridge_errors(n, rng) for n in sample_counts])
    curves = {
        "Tikhonov, solution": (noise_levels, tikhonov[0], 0.5),
        "Tikhonov, data": (noise_levels, tikhonov[1], 1),
        "l1, solution": (noise_levels, [compute_l1_error(noise) for noise in noise_levels], 1),
        "ridge, coefficients": (sample_counts, ridge[0], -0.25),
        "ridge, prediction": (sample_counts, ridge[1], -0.5),
    }
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    slopes = {}
    noise_axes, sample_axes, signal_axes = figure.subplots(1, 3)
    for name, (sizes, errors, theoretical_slope) in curves.items():
        slopes[name] = np.polyfit(np.log(sizes), np.log(errors), 1)[0], theoretical_slope
        print(label := f"{name}: slope {slopes[name][0]:.2f} (theory {theoretical_slope})")
        (noise_axes if sizes is noise_levels else sample_axes).loglog(sizes, errors, "o-", label=label)
    truth, l2_solution, l1_solution = deconvolve_spikes()
    signal_axes.plot(l2_solution, label="l2")
    signal_axes.plot(l1_solution, label="l1")
    signal_axes.plot(np.flatnonzero(truth), truth[truth != 0], "k.", label="truth")
    errors = [np.linalg.norm(x - truth) / np.linalg.norm(truth) for x in (l2_solution, l1_solution)]
    print("spike deconvolution: relative error {:.2f} with l2, {:.2f} with l1".format(*errors))
    for axes, label in (noise_axes, "noise"), (sample_axes, "samples"), (signal_axes, "position"):
        axes.set(xlabel=label, ylabel="error" * (axes is not signal_axes))
        axes.legend(fontsize=8)
    figure.savefig(output_path, dpi=90)
    return slopes, errors


if __name__ == "__main__":
    main()
