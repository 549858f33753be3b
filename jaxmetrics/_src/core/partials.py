"""Functions with bound options, as values that can key a compiled program."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Returned = TypeVar("Returned", covariant=True)


@dataclass(frozen=True)
class HashablePartial(Generic[Returned]):
    """A function with keyword options. Unlike `functools.partial`, equal ones compare equal."""

    function: Callable[..., Returned]
    options: tuple[tuple[str, Hashable], ...]

    def __call__(self, *args: object) -> Returned:
        return self.function(*args, **dict(self.options))


def bind(function: Callable[..., Returned], **options: Hashable) -> HashablePartial[Returned]:
    return HashablePartial(function, tuple(sorted(options.items())))
