"""Law checks for functions, operators and maps. Each raises AssertionError, naming the law that fails."""

from resolvent.testing.function_laws import check_constants, check_function, check_gradient, check_moreau, check_prox
from resolvent.testing.operator_laws import check_adjoint, check_map, check_norm, check_operator

__all__ = [
    "check_adjoint",
    "check_constants",
    "check_function",
    "check_gradient",
    "check_map",
    "check_moreau",
    "check_norm",
    "check_operator",
    "check_prox",
]
