"""Scale-out on Dask: a local cluster, tiles of data larger than memory, and operators in row blocks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
