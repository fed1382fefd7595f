"""Importing libraries that only an extra installs."""

import importlib
from typing import Any


def import_optional(module: str, extra: str) -> Any:
    """Import `module`. If it is missing, the error names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{module} is required; run: pip install 'resolvent[{extra}]'") from error
