"""Reads single tensors from the safetensors and .npz files that a spec names."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
from safetensors import SafetensorError, safe_open

from clserve.errors import SpecError
from clserve.specs.problems import at, refuse_lfs_pointer, suggestion

_NUMPY_DTYPES = ("F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "BOOL")
_CORRUPTION_ERRORS = (SafetensorError, zipfile.BadZipFile, zlib.error, TokenError, EOFError, ValueError, RuntimeError)


class _Safetensors:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._file = stack.enter_context(safe_open(path, framework="numpy"))
        self.names: list[str] = self._file.keys()

    def read(self, name: str) -> np.ndarray:
        dtype = self._file.get_slice(name).get_dtype()
        if dtype == "BF16":
            import ml_dtypes  # noqa: F401  (it registers bfloat16 with NumPy)

            return np.asarray(self._file.get_tensor(name), np.float32)
        if dtype not in _NUMPY_DTYPES:
            raise SpecError(f"{name!r} has the dtype {dtype}. Convert it to float16, bfloat16 or float32")
        return np.asarray(self._file.get_tensor(name))


class _Npz:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._archive = stack.enter_context(zipfile.ZipFile(path))
        self.names = [name.removesuffix(".npy") for name in self._archive.namelist() if name.endswith(".npy")]

    def read(self, name: str) -> np.ndarray:
        with self._archive.open(f"{name}.npy") as member:
            try:
                return np.lib.format.read_array(member, allow_pickle=False)
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
        raise SpecError(f"{name!r} holds pickled objects, which are never loaded. Save each array under its own name")


_FORMATS: dict[str, type[_Safetensors | _Npz]] = {".safetensors": _Safetensors, ".npz": _Npz}


class TensorFiles(ExitStack):
    """Opens each file on first use, and closes them all at the end of a `with` block."""

    def __init__(self, spec: Path) -> None:
        super().__init__()
        self._spec = spec
        self._open: dict[str, _Safetensors | _Npz] = {}

    def read(self, file: str, name: str) -> np.ndarray:
        path = self._locate(file)
        with at(path), _as_spec_errors():
            if file not in self._open:
                self._open[file] = self._opened(path)
            source = self._open[file]
            if name not in source.names:
                raise SpecError(f"no tensor {name!r}. {suggestion(name, source.names)}")
            return source.read(name)

    def _locate(self, file: str) -> Path:
        relative = file.replace("\\", "/")  # the spec may have been written on Windows
        path = self._spec.parent / relative
        # A link to a spec has its weights beside the link (as in a download cache) or beside its target.
        if self._spec.is_symlink() and not os.path.exists(path):  # noqa: PTH110  (it never raises)
            return self._spec.resolve().parent / relative
        return path

    def _opened(self, path: Path) -> _Safetensors | _Npz:
        if (kind := _FORMATS.get(path.suffix.lower())) is None:
            raise SpecError(
                "weights must be a .safetensors or .npz file. "
                "Convert a PyTorch checkpoint with safetensors.torch.save_file(state_dict, path)"
            )
        with path.open("rb") as file:
            refuse_lfs_pointer(file.read(64))
        return kind(path, self)


@contextmanager
def _as_spec_errors() -> Iterator[None]:
    try:
        yield
    except SpecError:
        raise
    except FileNotFoundError as error:
        raise SpecError("no such file. Paths are relative to the spec: keep its weights beside it") from error
    except (OSError, MemoryError) as error:
        raise SpecError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from error
    except _CORRUPTION_ERRORS as error:
        raise SpecError(f"the file is truncated, damaged or of another format ({error}). Copy it again") from error
