import contextlib
import signal

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def restore_sigint_handler():
    """Reinstall Python's handler. A shell starts background jobs with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def photograph():
    import skimage.data

    return (skimage.data.camera()[60:188, 170:330] / 255).astype(np.float32)


@pytest.fixture
def disable_kernels(monkeypatch):
    """A function that makes all later operations use the NumPy reference path and not the compiled kernels."""
    from resolvent.backend.cpu import jit
    from resolvent.linalg import spectral

    def raise_min_kernel_size():
        for module in jit, spectral:
            monkeypatch.setattr(module, "MIN_KERNEL_SIZE", 2**62)

    return raise_min_kernel_size


@pytest.fixture
def force_multiple_chunks(monkeypatch):
    """Split even small arrays into five chunks, so that the boundaries between threads are tested."""
    from resolvent.backend.cpu import thread_pool
    from resolvent.backend.fft import bases

    for module in thread_pool, bases:
        monkeypatch.setattr(module, "THREAD_COUNT", 5)
        monkeypatch.setattr(module, "GRAIN_SIZE", 64)


class Device:
    """A PyTorch device under test. Calling it moves an array to the device."""

    def __init__(self, name, simulation=None):
        self.name = name
        self.simulation = simulation

    def __call__(self, array):
        from resolvent.backend.cuda.devices import to_device

        return to_device(array, self.name)

    def to_numpy(self, tensor):
        assert tensor.device.type == self.name
        return tensor.numpy(force=True)

    @contextlib.contextmanager
    def assert_no_host_transfer(self):
        """Fail if any operation in the context transfers data between this device and the host."""
        import torch

        initial_count = len(self.simulation.transfers) if self.simulation else 0
        if self.name == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            if self.name == "cuda":
                torch.cuda.set_sync_debug_mode("default")
        assert not (self.simulation and self.simulation.transfers[initial_count:])


@pytest.fixture
def simulated(monkeypatch):
    import simulated

    with simulated.Simulation() as simulation:
        simulated.simulate_graphs(simulation, monkeypatch)
        yield Device(simulated.DEVICE, simulation)


@pytest.fixture(params=["cpu", "simulated", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return request.getfixturevalue("simulated") if request.param == "simulated" else Device(request.param)


@pytest.fixture
def host_transfers(device, monkeypatch):
    """The host transfers of steps without a stopping test on the simulated device, once constants are uploaded."""
    from resolvent.fixedpoint.device_iteration import DeviceIteration

    transfers = []
    original_step = DeviceIteration.step

    def step_and_collect_transfers(self, z, assess):
        initial_count = len(device.simulation.transfers)
        result = original_step(self, z, assess)
        if not assess and self._steps_since_reset > 2:
            # The step that records a graph reads values in order to compare the graph with the reference.
            step_transfers = device.simulation.transfers[initial_count:]
            transfers.extend(location for location in step_transfers if "matches_reference" not in location)
        return result

    if device.simulation:
        monkeypatch.setattr(DeviceIteration, "step", step_and_collect_transfers)
    return transfers


@pytest.fixture(scope="session")
def client():
    """Two worker processes on loopback."""
    from resolvent.distributed import local_cluster

    with local_cluster(2, threads=1, memory_limit="2GB") as client:
        yield client


@pytest.fixture
def kill_worker(client):
    """A function that kills one worker process of the test cluster, as a crash would. Its nanny restarts it."""
    import os

    import psutil

    def kill_first_worker():
        psutil.Process(min(client.run(os.getpid).values())).kill()

    yield kill_first_worker
    client.wait_for_workers(2)
