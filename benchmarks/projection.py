"""Time one forward and one adjoint projection against the CPU projectors of other libraries."""

import numpy as np

import resolvent as rv
from benchmarks.harness import (
    BenchmarkRunner,
    format_duration,
    measure_median_seconds,
    measure_peak_megabytes,
    print_header,
    print_row,
    time_call,
)
from resolvent.imaging.phantom import ellipses, project_ellipses


def create_astra_projector(A, projector_type):
    """Return ASTRA's projector of type `projector_type` for the geometry of `A`. It shares memory with NumPy arrays."""
    import astra

    shift = A.offsets.mean()
    if A.inverse_source_distance:
        geometry = astra.create_proj_geom("fanflat", A.pitch, A.detectors, A.angles, A.source_distance, 0)
    else:
        geometry = astra.create_proj_geom("parallel", A.pitch, A.detectors, A.angles)
    geometry = astra.geom_postalignment(geometry, shift) if shift else geometry
    return astra.OpTomo(astra.create_projector(projector_type, geometry, astra.create_vol_geom(*A.input_shape)))


def _prepare_resolvent(A, x):
    return lambda: A.H(A(x))


def _prepare_astra(A, x):
    projectors = [
        create_astra_projector(A, projector_type)
        for projector_type in (["line_fanflat"] if A.inverse_source_distance else ["linear", "line"])
    ]
    return min(
        (lambda projector=projector: projector.BP(projector.FP(x)) for projector in projectors),
        key=lambda run: time_call(run)[0],
    )


def _prepare_deepinv(A, x):
    import deepinv
    import torch

    # DeepInverse's sampling grids take gigabytes above this size.
    if A.inverse_source_distance or x.size * len(A.angles) > 1e8:
        return None
    angles = torch.tensor(np.degrees(A.angles), dtype=torch.float32)
    image = torch.tensor(x)[None, None]
    physics = deepinv.physics.Tomography(angles, len(x), circle=True, normalize=False)
    return lambda: physics.A_adjoint(physics.A(image))


def _prepare_scico(A, x):
    import jax.numpy
    from scico.linop.xray import XRayTransform2D

    if A.inverse_source_distance or x.size * len(A.angles) > 1e8:
        return None
    transform = XRayTransform2D(x.shape, A.angles, det_count=A.detectors)
    image = jax.numpy.asarray(x)
    return lambda: transform.adj(transform(image)).block_until_ready()


LIBRARIES = {
    "Resolvent": _prepare_resolvent,
    "ASTRA": _prepare_astra,
    "DeepInverse": _prepare_deepinv,
    "SCICO": _prepare_scico,
}


def _create_projector(beam, size, view_count):
    angles = np.arange(view_count) * np.pi / view_count
    return rv.Radon((size, size), angles) if beam == "parallel" else rv.FanBeam((size, size), 2 * angles, 2 * size)


def _time_projection(name, beam, size, view_count):
    run = LIBRARIES[name](_create_projector(beam, size, view_count), ellipses(size))
    if run is None:
        return None
    run()
    return measure_median_seconds(run, time_call(run)[0]), measure_peak_megabytes(run) if name == "Resolvent" else None


def benchmark_projection(arguments):
    runner = BenchmarkRunner(max_time_ratio=0)
    print_header("beam", "size", "views", "from analytic", *LIBRARIES)
    for beam in arguments.forms or ["parallel", "fan"]:
        for size in (size for size in arguments.sizes if size <= 1024):
            view_count = 180 if size <= 512 else 90
            A = _create_projector(beam, size, view_count)
            exact = project_ellipses(A)
            error = np.linalg.norm(A(ellipses(size)) - exact) / np.linalg.norm(exact)
            (resolvent_seconds, megabytes), *peer_timings = (
                runner.call_in_process(name, _time_projection, name, beam, size, view_count) for name in LIBRARIES
            )
            cells = [
                f"**{peer[0] / resolvent_seconds:.1f}x** ({format_duration(peer[0])})" if peer else "not run"
                for peer in peer_timings
            ]
            print_row(
                beam,
                f"{size}²",
                view_count,
                f"{error:.2%}",
                f"{format_duration(resolvent_seconds)}, {megabytes:.0f} MB",
                *cells,
            )


SUITES = {"projection": benchmark_projection}
