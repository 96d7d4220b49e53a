"""What fits on a device, and how many rows of a batch may run at once."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from clserve.compiler.launch_list import LaunchList
from clserve.errors import DeviceError, TooLargeError

# Kernels index with 32 bits, and tiles may overhang a tensor's end.
MAX_ELEMENTS = 2**31 - 2**26


class Capacity(NamedTuple):
    buffer_bytes: int  # the device's largest allocation
    call_bytes: int  # all tensors of one call together

    def excess(self, launch_list: LaunchList) -> str | None:
        """Why its tensors do not fit, or None if they do."""
        largest = max(memory.nbytes for memory in launch_list.memories)
        elements = max(launch_list.largest_grid, *(memory.elements for memory in launch_list.memories))
        total = sum(memory.nbytes for memory in (*launch_list.inputs, *launch_list.outputs))
        total += sum(launch_list.scratch.sizes)
        if largest > self.buffer_bytes:
            return f"a tensor takes {largest:,} bytes, and the device allocates at most {self.buffer_bytes:,} at once"
        if elements > MAX_ELEMENTS:
            return f"a layer has {elements:,} elements, and the limit is {MAX_ELEMENTS:,}"
        if total > self.call_bytes:
            return f"its tensors take {total:,} bytes, and the device has {self.call_bytes:,} for one call"
        return None

    def rows_at_once(self, total: int, may_split: Callable[..., bool], compile_for: Callable[[int], LaunchList]) -> int:
        """`may_split` is given the sizes of a slice and of the last one."""
        rows = total
        while reason := self.excess(compile_for(rows)):
            if rows <= 1:
                raise TooLargeError(f"even one row of the batch is too large: {reason}. Use smaller inputs")
            rows = -(-rows // 2)
            if not may_split(rows, total % rows or rows):
                raise DeviceError(
                    f"the batch is too large, and this op cannot run in slices since it mixes rows: {reason}. "
                    "Use smaller batches"
                )
        return rows


def check_host_memory(result_bytes: int) -> None:
    """With overcommit, the allocation would succeed and the process be killed when the result is written."""
    if sys.platform != "win32":
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if result_bytes > installed:
            raise TooLargeError(
                f"the result takes {result_bytes:,} bytes, and this machine has {installed:,}. Use smaller batches"
            )
