"""Finds a user's local modules: those that no installer put there, and that other nodes cannot be expected to have."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType


def is_local(name: str | None) -> bool:
    """Of a module that is imported already."""
    return name == "__main__" or _is_local(name or "", getattr(sys.modules.get(name or ""), "__dict__", {}))


def local_modules() -> dict[str, ModuleType]:
    modules = {name: module for name, module in list(sys.modules.items()) if type(module) is ModuleType}
    return {
        name: module for name, module in modules.items() if name == module.__name__ and _is_local(name, vars(module))
    }


def would_be_local(name: str) -> bool:
    """Imports nothing."""
    if (top := name.partition(".")[0]) in sys.modules:
        return is_local(top)
    spec = importlib.util.find_spec(top)
    return spec is not None and _is_local(top, {"__file__": spec.origin, "__path__": spec.submodule_search_locations})


def _is_local(name: str, attributes: dict[str, object]) -> bool:
    top, file, folders = name.partition(".")[0], attributes.get("__file__"), attributes.get("__path__")
    if top in ("clserve", "__main__", "__mp_main__") or top in sys.stdlib_module_names:
        return False
    if file is None and folders is not None:  # a folder without __init__.py
        with contextlib.suppress(Exception):
            file = f"{next(iter(folders))}/__init__.py"  # type: ignore[call-overload]
    if not isinstance(file, str) or not file.endswith(".py") or "-packages/" in file:
        return False
    parents = Path(file).absolute().parents
    return not _holds_installed(parents[min(name.count(".") + file.endswith("/__init__.py"), len(parents) - 1)])


@functools.cache
def _holds_installed(folder: Path) -> bool:
    """As after `pip install --target`."""
    return folder == Path(contextlib.__file__).parent or any(folder.glob("*.dist-info"))


@contextlib.contextmanager
def importing_afresh(folder: Path) -> Iterator[None]:
    """Local modules are imported from their present source, looking in `folder` first, and are forgotten afterwards."""
    hidden, wrote_bytecode = local_modules(), sys.dont_write_bytecode
    for name in hidden:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True  # Python would take it for an edit of the same size, made within the same second
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in local_modules():
            del sys.modules[name]
        sys.modules.update(hidden)
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(folder))
