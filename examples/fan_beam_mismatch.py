"""Fan-beam CT with a pixel-driven back-projector: matched, mismatched and divergent, mismatched and convergent.

The setting follows Chouzenoux et al. (2021): 50 views over 180°, 62 bins, and an l1 penalty on Symlet coefficients.
Run `python examples/fan_beam_mismatch.py [OUTPUT.png]`.
"""

import sys
import warnings
from functools import partial

import numpy as np
from matplotlib.figure import Figure

import resolvent as rv
from resolvent.imaging.phantom import ellipses

# Body, liver, kidneys, spine, aorta and two gas pockets, as (added value, semi-axes, centre, angle in degrees).
ABDOMEN = [
    (1.0, 0.9, 0.66, 0, 0, 0),
    (0.15, 0.36, 0.3, -0.4, 0.15, 30),
    (0.3, 0.1, 0.15, -0.38, -0.33, -25),
    (0.3, 0.1, 0.15, 0.4, -0.3, 25),
    (0.9, 0.12, 0.11, 0, -0.36, 0),
    (0.5, 0.05, 0.05, 0.08, -0.14, 0),
    (-0.9, 0.13, 0.08, 0.38, 0.3, -20),
    (-0.9, 0.05, 0.05, 0.62, 0.08, 0),
]


def run_experiment(size=128, view_count=50, bin_count=62, max_iter=1000):
    """Return the ground truth and, for each run by name, its result and its relative error at every step."""
    truth = ellipses(size, ABDOMEN).astype(float)
    angles = np.arange(view_count) * np.pi / view_count
    create_projector = partial(
        rv.FanBeam, truth.shape, angles, 4 * size, 2 * size, detectors=bin_count, spacing=1.5 * size / bin_count
    )
    # K's detector is shifted by half a bin. Without the shift, K has no guarantee either, but diverges very slowly.
    H = create_projector()
    K = create_projector(center=bin_count / 2).pixel_driven()
    z = H(truth) + 0.2 * np.random.default_rng(0).standard_normal(H.output_shape)
    sparsity = 0.1 * rv.L1() @ rv.Wavelet(truth.shape, "sym2")
    x0 = H.fbp(z, "hann")
    runs = {}

    def build_problem(A, kappa):
        return rv.SquaredL2(z) @ A + kappa * rv.SquaredL2() + sparsity

    def record_run(name, run):
        errors = []

        def record_error(snapshot):
            errors.append(np.linalg.norm(snapshot.x - truth) / np.linalg.norm(truth))

        result = run(callback=record_error)
        runs[name] = result, errors
        print(f"{name}: {result.iterations} steps, error {errors[-1]:.3g}, guarantee: {result.guarantee}")

    report = rv.mismatch.analyze(H, K, kappa=0.01)
    print(report)
    record_run("matched, κ = 0.01", partial(rv.solve, build_problem(H, 0.01), x0=x0, tol=1e-5))

    # `solve` rejects this configuration, so the forward-backward map is iterated directly.
    step = 1.9 / report.lambda_max
    T = rv.Map(lambda x: sparsity.prox(x - step * (K(H(x) - z) + 0.01 * x), step))
    with warnings.catch_warnings(action="ignore", category=rv.ConvergenceWarning):
        record_run("mismatched, κ = 0.01", partial(rv.fixed_point, T, x0, max_iter=max_iter))

    kappa = 1.2 * report.least_kappa
    name = f"mismatched, κ = {kappa:.3g}"
    record_run(name, partial(rv.solve, build_problem(H.with_adjoint(K), kappa), x0=x0, tol=1e-4))
    mismatched, _ = runs[name]
    minimiser = rv.solve(build_problem(H, kappa), tol=1e-10).x
    print(
        f"Its distance from the minimiser is {np.linalg.norm(mismatched.x - minimiser):.3g}; the computable bound is "
        f"{mismatched.error_bound:.3g}, and the one that needs the minimiser "
        f"{rv.mismatch.analyze(H, K, kappa).error_bound(minimiser, z):.3g}."
    )
    return truth, runs


def draw_runs(truth, runs, output_path):
    figure = Figure(figsize=(12, 2.6), layout="constrained")
    *panels, curves = figure.subplots(1, 5, width_ratios=[1, 1, 1, 1, 1.5])
    images = {"object": truth} | {name: result.x for name, (result, _) in runs.items()}
    for panel, (name, image) in zip(panels, images.items()):
        panel.imshow(image, cmap="gray", vmin=0, vmax=1.9)
        panel.set(title=name, xticks=[], yticks=[])
    for name, (_, errors) in runs.items():
        curves.loglog(range(1, len(errors) + 1), errors, label=name)
    curves.set(xlabel="step", ylabel="relative error")
    curves.legend(fontsize=8)
    figure.savefig(output_path, dpi=80)


if __name__ == "__main__":
    draw_runs(*run_experiment(), sys.argv[1] if len(sys.argv) > 1 else "fan_beam_mismatch.png")
