from .cluster import local_cluster as local_cluster
from .sharding.operator import Sharded as Sharded
from .sharding.operator import shard as shard
from .tiling.api import tiled as tiled
from .tiling.result import TiledResult as TiledResult
