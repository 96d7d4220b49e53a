"""Makes a `Hook` of a function or its name. Its code and that of the local modules it uses are pickled by value."""

import contextlib
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import io
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import pyarrow as pa
from ray import cloudpickle

from clserve.errors import InputError
from clserve.jobs.storage import reason
from clserve.jobs.transforms.hooks.digest import CACHED, digest_of
from clserve.jobs.transforms.hooks.hook import Hook
from clserve.jobs.transforms.hooks.modules import importing_afresh, is_local, local_modules, would_be_local
from clserve.specs.problems import suggestion

_PARAMETERS = {"--preprocess": ("row",), "--postprocess": ("outputs", "row")}


def load_hook(flag: str, given: str | Callable[..., Any]) -> Hook:
    """A named function is identified by its source files, and any other by its code and the values that it uses."""
    if callable(given):
        pickled, imported = _checked_and_pickled(flag, given, local_modules)
        return Hook(flag, pickled, digest_of([given, imported]), _declared_schema(given))
    where, _, name = given.rpartition(":")
    if where == "__main__" and callable(function := getattr(sys.modules[where], name, None)):  # which may have no file
        return load_hook(flag, function)
    file = Path(where).expanduser().absolute() if where.endswith(".py") else None
    with importing_afresh(file.parent if file else Path.cwd()):
        try:
            module = _run_file(file) if file else importlib.import_module(where)
        except (Exception, SystemExit) as error:
            raise InputError(f"{flag}: {where} cannot be imported: {type(error).__name__}: {reason(error)}") from error
        try:
            function = functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            raise InputError(f"{flag}: {where} has no function {name!r}. {suggestion(name, known)}") from None

        def sent_modules() -> dict[str, ModuleType]:
            """With the function's own, even if that is installed here."""
            has_source = (getattr(module, "__file__", None) or "").endswith(".py")
            return local_modules() | ({module.__name__: module} if has_source and not module.__package__ else {})

        pickled, _ = _checked_and_pickled(flag, function, sent_modules)
        return Hook(flag, pickled, _source_digest(name, {module, *sent_modules().values()}), _declared_schema(function))


def _run_file(file: Path) -> ModuleType:
    """Under its own name, by which its siblings may import it, unless a library has that."""
    is_free = file.stem.isidentifier() and file.stem not in sys.modules and would_be_local(file.stem)
    module = ModuleType(file.stem if is_free else "_clserve_hook")
    module.__file__ = str(file)
    code = compile(file.read_bytes(), file, "exec")
    sys.modules[module.__name__] = module
    exec(code, vars(module))
    return module


def _source_digest(name: str, modules: set[ModuleType]) -> str:
    """It depends on neither the files' places nor their line endings."""
    files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    digests = sorted(hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest() for file in files)
    return hashlib.sha256(" ".join([name, *digests]).encode()).hexdigest()


def _declared_schema(function: object) -> pa.Schema | None:
    return schema if isinstance(schema := getattr(function, "schema", None), pa.Schema) else None


def _checked_and_pickled(
    flag: str, function: Any, by_value: Callable[[], dict[str, ModuleType]]
) -> tuple[bytes, dict[str, ModuleType]]:
    """Also gives the local modules that the function imports only when it is called, which travel with it."""
    try:
        with contextlib.suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(function, follow_wrapped=False).bind(*_PARAMETERS[flag])
    except TypeError as error:
        raise InputError(f"{flag} takes a function of ({', '.join(_PARAMETERS[flag])}), but: {error}") from None
    imported = dict[str, ModuleType]()
    try:
        while True:
            pickler = _Pickler(file := io.BytesIO())
            with contextlib.ExitStack() as stack:
                for name, module in by_value().items():
                    if name not in cloudpickle.list_registry_pickle_by_value():
                        cloudpickle.register_pickle_by_value(module)
                        stack.callback(cloudpickle.unregister_pickle_by_value, module)
                pickler.dump((function, imported))
            if not (names := sorted(filter(would_be_local, pickler.imports - imported.keys()))):
                return file.getvalue(), imported
            imported |= {name: importlib.import_module(name) for name in names}
    except Exception as error:
        advice = "Make such objects inside the function, or in another with @functools.cache"
        raise InputError(f"{flag} cannot be sent to the job's tasks: {reason(error)}. {advice}") from error


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.imports = set[str]()  # by the code that it has pickled

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.imports |= _imports_of(value)
        if isinstance(value, CACHED) and (is_local(value.__module__) or "<locals>" in value.__qualname__):
            return _cached, (value.__wrapped__, value.cache_parameters())  # which would be pickled by name
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _imports_of(code: CodeType) -> set[str]:
    """Those by absolute name, with their parent packages."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    pairs = zip(steps, steps[2:], strict=False)  # an import's level is loaded two steps before it
    names = [step.argval for level, step in pairs if step.opname == "IMPORT_NAME" and level.argval == 0]
    return {parent for name in names for parent in itertools.accumulate(name.split("."), "{}.{}".format)}
