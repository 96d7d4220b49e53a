"""A digest of a function, which is the same in every process. Its pickle is not: that has addresses, paths and ids."""

import contextlib
import dis
import functools
import hashlib
import sys
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from ray import cloudpickle

from clserve.jobs.transforms.hooks.modules import is_local
from clserve.ops.frozen import Frozen

CACHED: Any = type(functools.cache(print))


def digest_of(value: object) -> str:
    """It covers local code and all the values that this refers to. A library's function counts by its name alone."""
    return _Digester().digest(value).hex()


class _Digester:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, bytes]] = {}  # which keeps each object alive, so that no id is used again

    def digest(self, value: Any) -> bytes:
        if value is None or value is ... or type(value) in (bool, int, float, complex, str):
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(value).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            parts = b"".join(map(self.digest, self._parts(value)))
            self._seen[id(value)] = value, hashlib.sha256(type(value).__name__.encode() + parts).digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[object]:
        if type(value) in (tuple, list):
            return list(value)
        if type(value) is dict or isinstance(value, set | frozenset):  # whose order depends on the process's hash seed
            return sorted(map(self.digest, value.items() if isinstance(value, dict) else value))
        if isinstance(value, ModuleType):
            return [_attributes(value) if is_local(value.__name__) else value.__name__]
        if isinstance(value, FunctionType | type | CACHED) and _is_from_a_library(value):
            return value.__module__.partition(".")[0], value.__qualname__
        if isinstance(value, FunctionType):
            used = {name: value.__globals__[name] for name in _names(value.__code__) & value.__globals__.keys()}
            cells = list(value.__closure__ or ())
            return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, vars(value)
        if isinstance(value, CellType):
            with contextlib.suppress(ValueError):  # its variable is not yet assigned
                return [value.cell_contents]
            return ()
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if isinstance(value, type):
            return value.__name__, value.__bases__, _attributes(value)
        return _state(value)


def _is_from_a_library(value: Any) -> bool:
    return value.__module__ in sys.modules and not is_local(value.__module__) and "<" not in value.__qualname__


def _names(code: CodeType) -> set[str]:
    """The globals that it reads. `co_names` has the names of attributes too, which unrelated globals may share."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own.union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _attributes(owner: object) -> dict[str, object]:
    """Without Python's own records, such as the file's path."""
    attributes = {name: value for name, value in vars(owner).items() if name != "_abc_impl"}
    return {name: value for name, value in attributes.items() if name[:2] != "__" or isinstance(value, FunctionType)}


def _state(value: Any) -> Iterable[object]:
    """What pickling would keep of an object."""
    if isinstance(value, CACHED):
        return [value.__wrapped__]
    if isinstance(value, Frozen):
        return [value.fingerprint]
    if type(value).__module__.startswith("torch") and hasattr(value, "detach"):  # its pickle has an address
        return str(value.dtype), value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return str(value.dtype), value.shape, value.tobytes()
    reduce = cloudpickle.CloudPickler.dispatch_table.get(type(value))
    try:
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except TypeError:  # such as a lock that a library's own pickling leaves out
        return ()
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if index in (3, 4) and part else part for index, part in enumerate(reduced)]
