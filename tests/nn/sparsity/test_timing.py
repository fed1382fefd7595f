"""Measurement of latency."""

import time

import torch
from torch import nn

import resolvent as rv


def test_latency_is_median_per_model_without_warm_up(monkeypatch):
    clock = [0.0]

    class DelayedModel(nn.Module):
        def __init__(self, *delays):
            super().__init__()
            self.delays = list(delays)

        def forward(self, x):
            clock[0] += self.delays.pop(0)
            return x

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert rv.nn.measure_latency([DelayedModel(99, 1, 9, 2), DelayedModel(99, 5, 5, 5)], torch.ones(1)) == [2, 5]
