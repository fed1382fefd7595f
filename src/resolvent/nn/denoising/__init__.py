"""Denoising networks: architectures, files and training."""

from resolvent.backend.optional_dependencies import import_optional

import_optional("torch", "torch")
import_optional("safetensors", "torch")
