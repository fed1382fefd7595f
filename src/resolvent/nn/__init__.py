"""PyTorch networks."""

import lazy_loader

# The public names are listed in __init__.pyi; PyTorch loads when one of them is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
