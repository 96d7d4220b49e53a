"""What a job needs of a file system."""

import hashlib
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO, ClassVar, Literal, Self


@dataclass(frozen=True)
class Place(ABC):
    """The path of a file or folder, which any node can be sent. Its methods raise `OSError`."""

    path: str

    threads: ClassVar[int]  # that are worth using for many small requests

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
    def stamp(self) -> int:
        """64 bits that change when the file may have. 0 if it is missing or forbidden, but never for an outage."""

    def fingerprint(self) -> int | None:
        """Like a stamp, but new permissions, owners and links leave it alone. None if they leave the stamp alone."""
        return None

    @abstractmethod
    def names(self) -> list[str]:
        """Of all that is directly in this folder, if there is one."""

    @abstractmethod
    def walk(self, depth: float) -> Iterator[tuple[str, int]]:
        """The relative path and stamp of each file that is not hidden, down to at least `depth` levels."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """For reading and seeking."""

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    @abstractmethod
    def write(self, content: bytes | memoryview) -> None:
        """Durably, but perhaps not at once. The folder must exist."""

    @abstractmethod
    def move(self, target: Self) -> None:
        """Makes or replaces `target` at once."""

    def replace_with(self, content: bytes | memoryview, scratch: Self) -> None:
        """Makes or replaces the file at once, and makes its folder."""
        scratch.write(content)
        self.parent.make_folder()
        scratch.move(self)

    @abstractmethod
    def make_folder(self) -> None:
        """With its parents, unless it exists."""

    @abstractmethod
    def remove(self) -> None:
        """The file, if there is one."""

    @abstractmethod
    def remove_folder(self) -> None:
        """With what is in it, if there is one."""


def stamp_of(*facts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(facts).encode(), digest_size=8).digest())


def is_hidden(name: str) -> bool:
    """Whether an operating system or a tool left it there, rather than the user."""
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "lost+found")


def reason(error: BaseException) -> str:
    """One line on what went wrong."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split()) or type(error).__name__
