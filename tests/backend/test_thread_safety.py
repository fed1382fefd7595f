"""Networks and problems that threads share, and learned priors in child processes."""

import multiprocessing
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import resolvent as rv
from resolvent.planning.plug_and_play.denoiser import use_eval_mode

IMAGES = np.random.default_rng(0).random((3, 32, 36), np.float32)


def assert_same_in_threads(call, inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        concurrent_results = list(pool.map(call, inputs))
    assert all(map(np.array_equal, concurrent_results, map(call, inputs)))


@pytest.mark.parametrize("name", ["learned", "certified", "realsn"])
def test_threads_share_a_network(name):
    network = rv.nn.load_denoiser(name).train()
    assert_same_in_threads(lambda y: rv.denoise(y, prior=network, tol=0.05).x, IMAGES)
    assert all(submodule.training for submodule in network.modules())


def test_eval_mode_lasts_until_last_context_exits():
    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Dropout().eval())
    first = use_eval_mode(module)
    first.__enter__()
    with use_eval_mode(module):
        first.__exit__(None, None, None)
        assert not module[0].training
    assert module[0].training
    assert not module[1].training


def test_threads_share_a_problem_and_its_data():
    fit = rv.SquaredL2(IMAGES[0]) @ rv.Convolution(rv.gaussian_psf(1), IMAGES[0].shape)
    assert_same_in_threads(lambda weight: rv.solve(fit + weight * rv.TV(), tol=1e-3).x, [0.01, 0.02, 0.01])
    X = IMAGES[0].astype(float)
    assert_same_in_threads(lambda y: rv.learn.LassoCV(alphas=5, cv=2).fit(X, y).coef_, X.T[:3])


def test_tiled_run_does_not_suppress_warnings_of_other_threads():
    started, done = threading.Event(), threading.Event()

    def run_blocking_denoiser(x):
        started.set()
        done.wait(30)
        return x / 2

    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(record=True, action="always") as caught:
        tiles = pool.submit(rv.distributed.tiled, rv.denoise, IMAGES[0], prior=run_blocking_denoiser, weight=1.0)
        started.wait(30)
        rv.denoise(IMAGES[0], weight=0.1, max_iter=1)
        done.set()
        tiles.result()
    assert [warning.category for warning in caught] == [rv.ConvergenceWarning]


@pytest.mark.parametrize("start_method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_child_process_runs_network_after_parent(start_method):
    thread_count = torch.get_num_threads()
    options = {"prior": "learned", "tol": 0.05}
    torch.set_num_threads(2)
    expected = rv.denoise(IMAGES[0], **options)
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        torch.set_num_threads(thread_count)
        child = pool.apply_async(rv.denoise, (IMAGES[0],), options).get(120)
    assert child.x == pytest.approx(expected.x, abs=1e-5)
