"""Each ONNX operator in terms of the graph's primitives. Importing a module registers its operators."""

import importlib
import pkgutil

from clserve.graph.onnx.node import OPERATORS as OPERATORS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
