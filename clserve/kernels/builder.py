"""Collects the launches of one graph for one input shape."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from clserve.kernels.launch import GPU_GROUP, Constant, Launch, Memory, Value, Work, ceil_div, divisor, program
from clserve.kernels.target import Target
from clserve.kernels.tensor import Tensor

_TASKS_PER_CORE = 16


class Choice(NamedTuple):
    """A launch that any of several tiles can do, which is what `clserve tune` searches."""

    layer: str
    tiles: Sequence[Any]  # the default first
    launch: Callable[["Builder", Any], None]
    inputs: tuple[Tensor, ...]
    output: Tensor

    def setting(self, tile: object) -> str:
        return f"{self.layer}: {tile}"


class IndexCheck(NamedTuple):
    """An axis that a launch reads at indices from the batch."""

    layer: str
    size: int


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []
        self.largest_grid = 0
        self.work = Work()
        self.choices: list[Choice] = []
        self.index_checks: list[IndexCheck] = []
        self.bad_index = Memory(2, 8)  # which check failed, counted from 1, and for what index

    def choose(self, choice: Choice) -> None:
        """Only a tile that this release declares can be chosen, whatever the cache says."""
        self.choices.append(choice)
        tuned = (tile for tile in choice.tiles if choice.setting(tile) in self.target.tuned)
        choice.launch(self, next(tuned, choice.tiles[0]) if self.target.tuned else choice.tiles[0])

    def launch(
        self,
        path: str,
        defines: dict[str, int | str],
        groups: tuple[int, ...],
        group_size: int,
        *arguments: Memory | Constant | Value,
    ) -> None:
        if all(groups):
            specialised = program(path, IS_CPU=self.target.is_cpu, GROUP_SIZE=group_size, **defines)
            self.launches.append(Launch(specialised, groups, group_size, arguments, self.work))

    def launch_grid(
        self,
        path: str,
        defines: dict[str, int | str],
        outers: int,
        inners: int,
        *arguments: Memory | Constant | Value,
    ) -> None:
        """Launches a kernel that walks a `grid`, its last argument, with FOR_OUTER and FOR_INNER."""
        self.largest_grid = max(self.largest_grid, outers * inners)
        if self.target.is_cpu:
            groups, size = min(outers, outers * inners, _TASKS_PER_CORE * self.target.compute_units), 1
        else:
            groups, size = ceil_div(outers * inners, GPU_GROUP), GPU_GROUP
        self.launch(path, defines, (groups,), size, *arguments, (outers, divisor(inners)))
