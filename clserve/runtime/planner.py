"""Plans for each op and input shape, in bounded caches."""

import functools
import gc
from collections import Counter
from collections.abc import Callable
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from clserve.graph.graph import identity, values_of
from clserve.graph.passes import optimize
from clserve.graph.tracing import graph_of
from clserve.kernels.recipe import Recipe, make_recipe
from clserve.kernels.target import Target
from clserve.ops import Op
from clserve.ops.base import Batch, Given, Specs, each
from clserve.ops.batches import check_batch, describe, may_split_rows, row_count
from clserve.ops.spec import FLOAT32, FLOAT64, Layout, Spec
from clserve.runtime.buffers import DeviceMemory
from clserve.runtime.capacity import Capacity, check_host_memory
from clserve.runtime.lru import Lru
from clserve.runtime.plan import Plan
from clserve.runtime.programs import Programs, Source

_SCHEDULES = 128
_WEIGHT_BYTES = 4 << 30

Rows = slice | EllipsisType


class Schedule(NamedTuple):
    """How one op runs on batches of one shape."""

    input_dtypes: tuple[np.dtype, ...]  # as the device takes them
    results: Specs
    slices: list[tuple[Rows, Plan]]  # one, unless the batch is too large for the device or its result is empty

    @property
    def program_count(self) -> int:
        return max((plan.program_count for _, plan in self.slices), default=0)

    @property
    def uses_tensor_cores(self) -> bool:
        return any(program.kernel_name == "tensor_core" for _, plan in self.slices[:1] for program in plan.programs)


class Planner:
    """For one thread at a time, except that any may ask what is `cached`."""

    def __init__(self, target: Target, programs: Programs, memory: DeviceMemory) -> None:
        self.target = target
        device = memory.context.devices[0]
        # A second call's input and output, and the weights, need room too.
        self.capacity = Capacity(device.max_mem_alloc_size, device.global_mem_size // 3)
        self._weight_bytes = min(_WEIGHT_BYTES, device.global_mem_size // 4)
        self._programs = programs
        self._memory = memory
        self._schedules: Lru[object, Schedule] = Lru(_SCHEDULES)
        self._made = 0

    def cached(self, op: Op, batch: Batch, layout: Layout) -> Schedule | None:
        return self._schedules.get(self._key(op, batch, layout))

    def schedule(self, op: Op, batch: Batch, layout: Layout, sources: Counter[Source]) -> Schedule:
        if schedule := self.cached(op, batch, layout):
            sources["memory"] += schedule.program_count
            return schedule
        schedule = self._schedules.put(self._key(op, batch, layout), self._make(op, batch, layout, sources))
        while self._memory.constant_bytes > self._weight_bytes and len(self._schedules) > 1:
            self._schedules.drop_oldest()
        self._made += 1
        if self._made % _SCHEDULES == 0:
            gc.collect()  # each dropped kernel leaves a cycle of pyopencl's, too old for Python to look at soon
        return schedule

    def plan(self, recipe: Recipe, sources: Counter[Source]) -> Plan:
        return Plan(recipe, self._programs, self._memory, sources)

    def _key(self, op: Op, batch: Batch, layout: Layout) -> object:
        return op.fingerprint, layout, self.target, identity(describe(op, batch, layout))

    def _make(self, op: Op, batch: Batch, layout: Layout, sources: Counter[Source]) -> Schedule:
        specs = check_batch(op, batch, layout)
        results, given = each(specs), describe(op, batch, layout)
        if results[0].dtype != FLOAT64:
            given = _changed(given, lambda x: Spec(x.shape, FLOAT32) if x.dtype == FLOAT64 else x)
        dtypes = tuple(x.dtype for x in each(values_of(given)) if x.data is None)
        if not any(result.size for result in results):
            return Schedule(dtypes, specs, [])
        check_host_memory(sum(result.size * result.dtype.itemsize for result in results))
        total = row_count(batch)

        @functools.cache
        def recipe_for(rows: int) -> Recipe:
            part = given if rows == total else _changed(given, lambda x: x.with_rows(rows))
            return make_recipe(optimize(graph_of(op, part)), layout, self.target)

        step = self.capacity.rows_at_once(total, lambda: may_split_rows(op, each(batch)[0].ndim), recipe_for)
        parts: list[tuple[Rows, int]] = [(..., total)]
        if step < total:
            parts = [(slice(start, start + step), min(step, total - start)) for start in range(0, total, step)]
        plans = {rows: self.plan(recipe_for(rows), sources) for rows in {rows for _, rows in parts}}
        return Schedule(dtypes, specs, [(part, plans[rows]) for part, rows in parts])


def _changed(given: Given, change: Callable[[Spec], Spec]) -> Given:
    if isinstance(given, Spec):
        return change(given)
    return {name: change(x) if isinstance(x, Spec) else x for name, x in given.items()}
