"""Plans for each op and input shape, in bounded caches."""

import functools
import gc
from collections import Counter
from collections.abc import Callable
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from clserve.errors import InputError
from clserve.graph.graph import Graph, identity, values_of
from clserve.graph.passes import optimize
from clserve.graph.row_independence import keeps_rows_apart
from clserve.graph.tracing import graph_of
from clserve.kernels.recipe import Recipe, make_recipe
from clserve.kernels.target import Target
from clserve.ops import Op
from clserve.ops.batches import Batch, Given, Specs, check_batch, describe, each
from clserve.ops.spec import FLOAT32, FLOAT64, Layout, Spec
from clserve.runtime.build.programs import Programs, Source
from clserve.runtime.device.capacity import Capacity, check_host_memory
from clserve.runtime.lru import Lru
from clserve.runtime.memory.buffers import DeviceMemory
from clserve.runtime.plan import Plan

_SCHEDULES = 128
_GPU_WEIGHT_BYTES, _CPU_WEIGHT_BYTES = 4 << 30, 2 << 30  # a CPU's are host memory

Rows = slice | EllipsisType


class Schedule(NamedTuple):
    """How one op runs on batches of one shape."""

    input_dtypes: tuple[np.dtype, ...]  # as the device takes them
    results: Specs
    slices: list[tuple[Rows, Plan]]  # one, unless the batch is too large for the device or its result is empty
    unsliced: frozenset[int] = frozenset()  # the inputs that each slice gets whole, such as one that broadcasts

    @property
    def program_count(self) -> int:
        return max((plan.program_count for _, plan in self.slices), default=0)

    @property
    def constant_bytes(self) -> int:
        return sum(held.nbytes for held in {held for _, plan in self.slices for held in plan.constants})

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
        self._weight_bytes = min(_CPU_WEIGHT_BYTES if target.is_cpu else _GPU_WEIGHT_BYTES, device.global_mem_size // 4)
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
        # A model that is over the budget by itself keeps its other shapes' plans, which share its weights.
        limit = max(self._weight_bytes, schedule.constant_bytes * 5 // 4)
        while self._memory.constant_bytes > limit and len(self._schedules) > 1:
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
        if results[0].dtype != FLOAT64 and not op._takes_doubles:
            given = _changed(given, lambda x: Spec(x.shape, FLOAT32) if x.dtype == FLOAT64 else x)
        inputs = [x for x in each(values_of(given)) if x.data is None]
        dtypes = tuple(x.dtype for x in inputs)
        if not any(result.size for result in results):
            return Schedule(dtypes, specs, [])
        check_host_memory(sum(result.size * result.dtype.itemsize for result in results))
        total = results[0].shape[0] if results[0].shape else 1

        def graph_for(rows: int) -> Graph:
            return graph_of(op, _changed(given, lambda x: x.with_rows(rows) if x.shape[:1] == (total,) else x))

        @functools.cache
        def recipe_for(rows: int) -> Recipe:
            return make_recipe(optimize(graph_for(rows)), layout, self.target)

        @functools.cache
        def may_split() -> bool:
            try:
                return keeps_rows_apart(graph_for)
            except InputError:
                return False

        step = self.capacity.rows_at_once(total, may_split, recipe_for)
        parts: list[tuple[Rows, int]] = [(..., total)]
        if step < total:
            parts = [(slice(start, start + step), min(step, total - start)) for start in range(0, total, step)]
        plans = {rows: self.plan(recipe_for(rows), sources) for rows in {rows for _, rows in parts}}
        unsliced = frozenset(index for index, x in enumerate(inputs) if x.shape[:1] != (total,))
        return Schedule(dtypes, specs, [(part, plans[rows]) for part, rows in parts], unsliced)


def _changed(given: Given, change: Callable[[Spec], Spec]) -> Given:
    if isinstance(given, Spec):
        return change(given)
    return {name: change(x) if isinstance(x, Spec) else x for name, x in given.items()}
