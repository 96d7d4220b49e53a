"""What `Session.profile` gives: a row for each launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.table import Table


@dataclass(frozen=True)
class LaunchProfile:
    layers: tuple[str, ...]  # those that are fused into it
    family: str  # a convolution's, else the kernel's name
    seconds: float
    flops: int  # of convolutions and matrix products
    bytes: int  # of the tensors and weights that it reads and writes
    is_integer: bool = False  # it computes with integers, or only moves them

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gbps(self) -> float:
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0


class Profile:
    """A sequence of launches that prints as a table."""

    def __init__(self, launches: Sequence[LaunchProfile]) -> None:
        self._launches = tuple(launches)

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self)

    def __len__(self) -> int:
        return len(self._launches)

    def __iter__(self) -> Iterator[LaunchProfile]:
        return iter(self._launches)

    def __getitem__(self, index: int) -> LaunchProfile:
        return self._launches[index]

    def __rich__(self) -> "Table":
        from rich.table import Column, Table
        from rich.text import Text

        names = Column("Layers", overflow="fold"), Column("Family", no_wrap=True), Column("Type", no_wrap=True)
        figures = (Column(title, justify="right", no_wrap=True) for title in ("us", "Share", "GFLOP/s", "GB/s"))
        table = Table(*names, *figures, box=None, pad_edge=False)
        total = self.seconds or 1
        for row in self:
            speeds = f"{row.gflops:,.1f}" if row.flops else "", f"{row.gbps:,.1f}"
            times = f"{row.seconds * 1e6:,.0f}", f"{row.seconds / total:.1%}"
            table.add_row(Text(_summary(row.layers)), row.family, "int" if row.is_integer else "float", *times, *speeds)
        table.add_row(f"{len(self)} launches", "", "", f"{self.seconds * 1e6:,.0f}", style="bold")
        return table

    def __repr__(self) -> str:
        from rich.console import Console

        console = Console(width=120, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return captured.get().rstrip("\n")


def _summary(layers: tuple[str, ...]) -> str:
    """The first ONNX node with its name, and the others by their kind alone."""
    text = " + ".join((*layers[:1], *(layer.partition(" '")[0] for layer in layers[1:])))
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
