"""Fast inverse problems and sparse learning, with a true statement of what is guaranteed."""

import lazy_loader

# The public names are listed in __init__.pyi; each module loads when one of its names is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.4.0"
