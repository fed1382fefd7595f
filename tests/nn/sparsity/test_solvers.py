"""Components of the layer solvers, against closed forms."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from resolvent.nn.sparsity.solvers.gram_matrix import CorrelationMatrix
from resolvent.nn.sparsity.solvers.subgradient import project_haugazeau


@given(st.integers(0, 10**6))
def test_haugazeau_projects_on_two_half_spaces(seed):
    anchor, point, displacement = np.random.default_rng(seed).normal(size=(3, 4))
    normals = np.array([anchor - point, displacement])
    result = project_haugazeau(*map(torch.tensor, (anchor, point, displacement))).numpy()
    slack = normals @ result - [normals[0] @ point, displacement @ (point - displacement)]
    multipliers = np.linalg.lstsq(normals.T, anchor - result)[0]
    assert np.allclose(multipliers @ normals, anchor - result)
    assert slack.max() < 1e-9
    assert multipliers.min() > -1e-9
    assert abs(slack @ multipliers) < 1e-7


@pytest.mark.parametrize(("rows", "width", "groups"), [(50, 6, 2), (5, 40, 2), (400, 300, 1), (300, 700, 1)])
def test_correlation_products_match_dense_matrix(rng, rows, width, groups):
    inputs = rng.normal(size=(rows, groups, width))
    weight = rng.normal(size=(groups, 3, width))
    scaled = inputs / np.linalg.norm(inputs, axis=0)
    matrix = np.einsum("rgi,rgj->gij", scaled, scaled)
    correlation = CorrelationMatrix(torch.tensor(inputs).flatten(1), groups)
    flat = torch.tensor(weight).flatten(0, 1)
    assert np.allclose(correlation.multiply_weight(flat), (weight @ matrix).reshape(-1, width))
    inverse = np.linalg.inv(matrix + 0.2 * np.eye(width))
    assert np.allclose(correlation.create_shifted_inverse(0.2)(flat), (weight @ inverse).reshape(-1, width))
