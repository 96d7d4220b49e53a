"""The form of a repository's defaults."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Refusal:
    """In place of a default that clserve cannot reproduce. It stops only a job that needs that default."""

    reason: str


Defaults = dict[str, Any]  # by the name of a `JobSpec` field
