"""Starting or joining Ray, and probing its nodes. Importing this does not import Ray."""

from clserve.cluster.sharing import acquire, release

__all__ = ["acquire", "release"]
