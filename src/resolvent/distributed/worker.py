"""The preload script of each worker process in a local cluster."""

import gc
import signal


def dask_setup(worker: object) -> None:
    """Initialise a worker process. Dask calls the function with this name."""
    # Ctrl-C reaches the entire process group, but only the client may decide which work is finished and stored.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    import resolvent

    # Running one kernel loads Numba. Unless they are frozen, its objects add 0.1 s to every garbage collection.
    resolvent.SquaredL2()([0.0] * 10_000)
    gc.collect()
    gc.freeze()
