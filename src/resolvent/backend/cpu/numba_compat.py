"""Every private Numba API that the package uses.

Numba may change these APIs in any release, so check this module first after an upgrade.
"""

from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

__all__ = ["NO_REFCOUNT_OPTIONS", "alloca_once_value", "for_range", "has_cpu_feature"]

NO_REFCOUNT_OPTIONS = {"_nrt": False}
"""Options of `numba.njit` that disable Numba's runtime, and with it reference counting and array allocation."""

alloca_once_value = cgutils.alloca_once_value
"""`alloca_once_value(builder, value)` emits a stack variable initialised to `value` and returns its address."""

for_range = cgutils.for_range
"""`with for_range(builder, count) as loop` emits a loop whose counter is `loop.index`."""


def has_cpu_feature(name: str) -> bool:
    """Return whether Numba compiles for a CPU with the LLVM feature `name`, such as "avx512f"."""
    return f"+{name}" in get_host_cpu_features().split(",")
