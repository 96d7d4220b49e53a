"""Turns a graph into kernel launches for a target. Nothing here touches a device."""
