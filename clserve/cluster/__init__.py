"""Starting or joining Ray, probing its nodes, and GPU visibility. Importing this does not import Ray."""

from clserve.cluster.sharing import acquire, release

__all__ = ["acquire", "release"]
