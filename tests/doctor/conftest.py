from tests.support.pocl import pip_pocl, warm_cache  # noqa: F401
