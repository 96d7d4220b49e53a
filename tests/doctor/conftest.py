from tests.runtime.conftest import _cache_with_pad, pip_pocl, warm_cache  # noqa: F401
