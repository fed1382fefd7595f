"""Commands with workers, tiles, devices, checkpoints and Ctrl-C."""

import json
import re
import shutil
import signal
from pathlib import Path

import dask
import h5py
import numpy as np
import pytest
import tifffile
import zarr

import resolvent as rv
from resolvent.fixedpoint import run_monitor
from resolvent.imaging.phantom import ellipses
from resolvent.jobs import batch_runner, imaging_job


@pytest.fixture
def counts(photograph, rng):
    return (1000 + 9000 * photograph + rng.normal(0, 200, photograph.shape)).astype(np.uint16)


@pytest.fixture
def scheduler_option(client):
    keys = client.security
    tls = {"ca-file": keys.tls_ca_file, "client.key": keys.tls_client_key, "client.cert": keys.tls_client_cert}
    with dask.config.set({f"distributed.comm.tls.{name}": value for name, value in tls.items()}):
        yield f"--scheduler {client.scheduler.address}"


@pytest.fixture
def schedule_sigint(monkeypatch):
    """Return a function that schedules SIGINT for the next run's first convergence check."""
    monkeypatch.setattr(run_monitor, "_MIN_SECONDS_BEFORE_GRACEFUL_STOP", 0.0)
    monkeypatch.setattr(run_monitor, "_REPEATED_SIGINT_SECONDS", 0.0)
    pending = []
    monkeypatch.setattr(
        run_monitor.RunMonitor, "update_best_iterate", lambda *_, **__: pending and signal.raise_signal(pending.pop())
    )
    return lambda: pending.append(signal.SIGINT)


def test_batch_on_workers_matches_serial_batch(run_command, counts, scheduler_option):
    Path("in").mkdir()
    for name in "abc":
        tifffile.imwrite(f"in/{name}.tif", np.roll(counts[:40, :50], ord(name), 0))
    Path("in/bad.tif").write_text("not an image")
    np.save("psf.npy", rv.gaussian_psf(0.7))
    command = "deblur in in/a.tif --psf psf.npy --weight 20 --tol 1e-2 -o"
    assert run_command(f"{command} here")[0] == 2
    status, stdout, stderr = run_command(f"{command} there --report all.html {scheduler_option}")
    assert status == 2
    assert "bad.tif" in stderr
    assert "already the output" in stderr
    assert "there/b.tif: weight" in stdout
    assert all(np.array_equal(tifffile.imread(f"here/{n}.tif"), tifffile.imread(f"there/{n}.tif")) for n in "abc")
    assert Path("all.html").read_text().count("<h1>") == 3


def test_prefetched_batch_matches_serial_batch(run_command, counts, monkeypatch):
    Path("in").mkdir()
    for number in range(5):
        tifffile.imwrite(f"in/{number}.tif", np.roll(counts[:20, :30], number, 0))
    Path("in/2.npy").write_text("not an image")
    np.save("in/4.npy", counts[:9, :9])
    command = "denoise in --suffix .tif --weight 300 -o out"
    serial = run_command(command)
    files = {path: path.read_bytes() for path in Path("out").iterdir()}
    shutil.rmtree("out")
    solved_in_parent = []
    solve = imaging_job.ImagingJob.run_item
    monkeypatch.setattr(
        imaging_job.ImagingJob,
        "run_item",
        lambda self, item, *a: solved_in_parent.append(item.name) or solve(self, item, *a),
    )
    monkeypatch.setattr(batch_runner, "_select_process_count", lambda durations, _: 2 * bool(durations))
    status, stdout, stderr = run_command(command)
    assert solved_in_parent == ["in/0.tif", "in/2.npy"]
    assert (status, stderr) == (2, serial[2])
    assert "already the output" in stderr
    assert re.sub(r"\S+ s;", "", stdout) == re.sub(r"\S+ s;", "", serial[1])
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == files


def test_workers_option_tiles_one_volume_on_local_cluster(run_command, counts, caplog):
    zarr.create_array("in.zarr", data=counts, attributes={"stain": "DAPI"})
    status, stdout, stderr = run_command("denoise in.zarr -o out.zarr --workers 1 --memory-limit 1GB --tile 80 --json")
    summary = json.loads(stdout)
    written = zarr.open("out.zarr")
    assert status == 0
    assert summary["tiles"] == 4
    assert summary["guarantee"]["kind"] == "none"
    assert "not proved" in stderr
    assert not [record for record in caplog.records if record.name.startswith("distributed")]
    assert written.dtype == np.uint16
    assert written.attrs["stain"] == "DAPI"
    assert run_command("denoise in.zarr -o out.zarr")[0] == 0
    assert abs(zarr.open("out.zarr")[...] - rv.denoise(counts).x).max() <= 0.5


def test_large_chunked_volume_is_tiled_automatically(run_command, counts, monkeypatch):
    monkeypatch.setattr(imaging_job, "_MAX_UNTILED_SAMPLES", 10_000)
    with h5py.File("in.h5", "w") as file:
        file["entry/image"] = counts
        file["other"] = counts
        file["entry/image"].attrs["unit"] = "photons"
    assert "tiles" in json.loads(run_command("denoise in.h5:entry/image -o out.h5 --json")[1])
    with h5py.File("out.h5") as file:
        assert file["entry/image"].attrs["unit"] == "photons"
        assert file["entry/image"].dtype == np.uint16


def test_raw_ct_and_upscaling_run_in_tiles(run_command, counts, scheduler_option):
    angles = np.arange(0, 180, 6.0)
    line_integrals = rv.Radon((32, 32), np.radians(angles))(np.pad(ellipses(28), 2) / 20)
    with h5py.File("scan.h5", "w") as file:
        file["exchange/data"] = (1e4 * np.exp(-line_integrals[:, None] * np.linspace(1, 2, 6)[:, None])).astype(
            np.uint16
        )
        file["exchange/data_white"] = np.full((2, 6, 32), 10_000, np.uint16)
        file["exchange/theta"] = angles
    command = "ct scan.h5 --rows 1: --views ::2 --spacing inf,1,1 --weight 0.01 -o"
    assert run_command(f"{command} whole.npy")[0] == 0
    status, stdout, _ = run_command(f"{command} parts.zarr --tile 2 {scheduler_option}")
    assert status == 0
    assert "global minimum" in stdout
    assert "centre 15.50" in stdout
    assert zarr.open("parts.zarr")[...] == pytest.approx(np.load("whole.npy"), abs=2e-3)
    tifffile.imwrite("in.tif", counts)
    assert run_command(f"upscale in.tif -o large.png --tile 80 --tol 1e-2 {scheduler_option}")[0] == 0


def test_fit_on_workers_matches_local_fit(run_command, rng, scheduler_option):
    X = rng.normal(size=(40, 6))
    np.savez("table.npz", X=X, y=X[:, 0] + 0.1 * rng.normal(size=40))
    local, remote = (json.loads(run_command(f"fit table.npz --json {option}")[1]) for option in ("", scheduler_option))
    assert remote["coefficients"] == pytest.approx(local["coefficients"])


def test_sigint_writes_best_result_and_repeated_command_resumes(run_command, counts, schedule_sigint):
    np.save("in.npy", counts.astype(np.float32))
    command = "denoise in.npy -o out.npy --weight 900 --checkpoint run.npz --json"
    schedule_sigint()
    status, stdout, stderr = run_command(command)
    first = json.loads(stdout)
    first_output = np.load("out.npy")
    assert status == 3
    assert first["interrupted"]
    assert "best result so far" in stderr
    schedule_sigint()
    status, stdout, stderr = run_command(command)
    assert json.loads(stdout)["iterations"] > first["iterations"]
    assert "left as it was" in stderr
    assert np.array_equal(np.load("out.npy"), first_output)
    assert Path("out.interrupted.npy").exists()
    assert run_command(command)[0] == 0


def test_sigint_stops_batch(run_command, counts, schedule_sigint):
    np.save("a.npy", counts)
    np.save("b.npy", counts)
    schedule_sigint()
    status, _, stderr = run_command("denoise a.npy b.npy -o out --weight 900 --checkpoint runs")
    assert status == 130
    assert "interrupted: 1 of 2 inputs" in stderr
    assert [path.name for path in (*Path("out").iterdir(), *Path("runs").iterdir())] == ["a.npy", "a.npy.checkpoint"]


@pytest.mark.parametrize("tiles", ["", "--tile 80"])
def test_device_gives_same_output(run_command, counts, tiles):
    np.save("in.npy", counts)
    for name, option in ("plain", ""), ("tensor", "--device cpu"):
        assert run_command(f"denoise in.npy -o {name}.npy {option} {tiles}")[0] == 0
    assert abs(np.load("tensor.npy").astype(int) - np.load("plain.npy")).max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device abacus", "not a PyTorch device"),
        ("--workers 0", "--workers"),
        ("--tile 2.5", "integers"),
        ("--tile 8,8,8", "2 axes"),
        ("--tile auto --report r.html", "--report"),
        ("--checkpoint in.npy", "as a checkpoint"),
        ("--checkpoint out.npy", "both"),
    ],
)
def test_invalid_option_is_rejected_in_one_line(run_command, counts, options, message):
    np.save("in.npy", counts)
    status, _, stderr = run_command(f"denoise in.npy -o out.npy {options}")
    assert status == 2
    assert message in stderr
    assert stderr.count("\n") == 1
    assert [path.name for path in Path().iterdir()] == ["in.npy"]
    assert np.array_equal(np.load("in.npy"), counts)


def test_invalid_input_found_by_a_worker_is_not_an_internal_error(run_command, counts, scheduler_option):
    data = counts.astype(np.float32)
    data[-1, -1] = np.inf
    zarr.create_array("in.zarr", data=data)
    status, _, stderr = run_command(f"denoise in.zarr -o out.zarr --tile 80 --weight 200 {scheduler_option}")
    assert status == 2
    assert "infinity" in stderr
    assert "Traceback" not in stderr
