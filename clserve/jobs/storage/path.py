"""`StoragePath`, the file system operations that a job needs."""

import hashlib
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO, ClassVar, Literal, Self


@dataclass(frozen=True)
class StoragePath(ABC):
    """The path of a file or folder, which can be sent to any node. Its methods raise `OSError`."""

    path: str

    threads: ClassVar[int]  # how many to use for many requests
    most_threads: ClassVar[int]  # for very many small ones

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @abstractmethod
    def kind(self) -> Literal["file", "folder"] | None:
        """None if there is nothing here."""

    @abstractmethod
    def stat_hash(self) -> int:
        """A 64-bit hash of the file's size, times and identity. 0 if it is missing or forbidden; an outage raises."""

    def fingerprint(self) -> int | None:
        """Like `stat_hash`, but not affected by new permissions, owners or links. None if `stat_hash` is not either."""
        return None

    @abstractmethod
    def names(self) -> list[str]:
        """The names directly in this folder, or none if it does not exist."""

    @abstractmethod
    def walk(self, depth: float) -> Iterator[tuple[str, int]]:
        """The relative path and stat hash of each file that is not hidden, down to at least `depth` levels."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """For reading and seeking."""

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    @abstractmethod
    def write(self, content: bytes | memoryview) -> None:
        """Durable, but perhaps not atomic. The folder must exist."""

    @abstractmethod
    def move(self, target: Self) -> None:
        """Creates or replaces `target` atomically."""

    def replace_with(self, content: bytes | memoryview, scratch: Self) -> None:
        """Creates or replaces the file atomically, and creates its folder."""
        scratch.write(content)
        self.parent.make_folder()
        scratch.move(self)

    @abstractmethod
    def make_folder(self) -> None:
        """Creates it and its parents, unless it exists."""

    @abstractmethod
    def remove(self) -> None:
        """Removes the file, if it exists."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Removes the folder and its contents, if it exists."""


def hash_stat(*facts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(facts).encode(), digest_size=8).digest())


def is_hidden(name: str) -> bool:
    """Whether an operating system or a tool left it there, rather than the user."""
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "lost+found")
