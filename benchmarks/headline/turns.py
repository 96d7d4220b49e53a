"""How sides are checked, timed in turns and reported."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

OWN = "clserve"


def error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected))


def check(title: str, errors: Mapping[str, float], limit: float) -> None:
    """Rounding adds up over a network, so clserve may pass a layer's limit where a peer is about as far off."""
    print(f"{title}, relative L2 errors:", ", ".join(f"{side} {value:.1e}" for side, value in errors.items()))
    if not errors[OWN] <= max(limit, *(1.5 * value for side, value in errors.items() if side != OWN)):
        raise SystemExit("clserve's result is wrong.")


def in_turns(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """The seconds that each side reports in each round, after one to warm up. The order turns round."""
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for number in range(rounds + 1):
        for side in list(sides)[:: 1 if number % 2 else -1]:
            seconds[side].append(sides[side]())
    return {side: taken[1:] for side, taken in seconds.items()}


def rows(work: str, seconds: Mapping[str, Sequence[float]]) -> list[list[str]]:
    """The ratio is the median of the rounds' own, which a slow drift of the machine does not move."""
    found = []
    for peer in (side for side in seconds if side != OWN):
        ratios = [theirs / ours for ours, theirs in zip(seconds[OWN], seconds[peer], strict=True)]
        times = [_in_units(statistics.median(seconds[side])) for side in (OWN, peer)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)
        found.append([work, peer, *times, f"{statistics.median(ratios):.2f}\N{MULTIPLICATION SIGN}{spread}"])
    return found


def _in_units(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds > 1.5 else f"{seconds * 1e3:,.{0 if seconds > 0.05 else 2}f} ms"


def print_table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> None:
    print(
        "", *(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)), "", sep="\n", flush=True
    )


def print_speeds(lines: Iterable[Sequence[str]]) -> None:
    print_table(("Work", "Peer", "clserve's time", "The peer's", "clserve's speed"), lines)
