"""Compressed sensing of a sparse signal at a sampling rate of 15 %, and of a photograph at 25 %."""

import numpy as np
import skimage.data

import resolvent as rv

rng = np.random.default_rng(1)
signal = np.zeros(1000)
signal[rng.choice(1000, 20, replace=False)] = rng.standard_normal(20)
A = rv.GaussianSensing(1000, 150)
recovered = rv.solve(rv.L1() + rv.L2Ball(0.0, A(signal)) @ A).x
signal_error = np.linalg.norm(recovered - signal) / np.linalg.norm(signal)
print(f"20 spikes in 1000 samples from 150 Gaussian measurements: relative error {signal_error:.1e}")

photo = skimage.data.camera()[64:320:2, 128:384:2].astype(np.float32) / 255
S = rv.StructuredSensing(photo.shape, photo.size // 4)
y = S(photo) + 0.005 * rng.standard_normal(S.output_shape, np.float32)
priors = {"total variation": rv.TV(), "wavelets": rv.L1() @ rv.Wavelet(photo.shape, "db2")}
images = {name: rv.solve(rv.SquaredL2(y) @ S + 0.002 * prior, tol=1e-3).x for name, prior in priors.items()}
psnrs = {name: -10 * np.log10(np.mean((x - photo) ** 2)) for name, x in {"S*y": S.H(y), **images}.items()}
print("A photograph from a quarter as many measurements:", ", ".join(f"{k} {v:.1f} dB" for k, v in psnrs.items()))
