"""Lipschitz constants of networks: proved bounds, estimates, and constraints for training."""

from resolvent.backend.optional_dependencies import import_optional

import_optional("torch", "torch")
