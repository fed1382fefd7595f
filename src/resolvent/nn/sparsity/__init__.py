"""Sparsifying trained networks by subdifferential inclusion (Verma and Pesquet, 2021)."""

from resolvent.backend.optional_dependencies import import_optional

import_optional("torch", "torch")
import_optional("safetensors", "torch")
