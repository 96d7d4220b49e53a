"""A pool in a process with many open files, whose workers reserve no GPU and must still see the node's."""

import os
import resource

import psutil

from clserve import Pool
from tests.support.workload import CONV, assert_right, batches

hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, hard_limit))
held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
os.environ["CUDA_VISIBLE_DEVICES"] = "7"


class VisibleGpus:
    """Fails in the worker that reads it, with that worker's variable."""

    def __reduce__(self):
        return exec, ("import os; raise KeyError('visible: ' + os.environ['CUDA_VISIBLE_DEVICES'])",)


with Pool(1, "cpu") as pool:
    import ray

    assert_right(pool.map(CONV, batches(2, size=96)), batches(2, size=96))
    assert "visible: 7" in str(pool.submit(CONV, ray.put(VisibleGpus())).exception())
assert psutil.Process().children() == []
print(ray.__version__)
