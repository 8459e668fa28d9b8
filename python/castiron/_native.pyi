from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, final

__all__ = [
    "NO_GRADIENTS",
    "Function",
    "Memory",
    "Tape",
    "__version__",
    "allocate",
    "command",
    "configure",
    "dtype_name",
    "export",
    "part_dtypes",
    "results",
    "stored_bits",
]
__version__: str
NO_GRADIENTS: str

@final
class Function:
    def __new__(cls, trace: Callable[..., Any]) -> Function: ...
    def run(self, layouts: Any, leaves: tuple[Any, ...], out: Any, /) -> Any: ...

@final
class Tape:
    def __new__(
        cls,
        steps: Sequence[tuple[str, Any]],
        products: Sequence[tuple[tuple[int, int], int, bool]],
        held_arrays: Sequence[int],
    ) -> Tape: ...

@final
class Memory:
    def __new__(cls, gpu: int | None, shape: Sequence[int]) -> Memory: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(self, *, stream: int | None = None, max_version: tuple[int, int] | None = None) -> object: ...

def allocate(kind: type, gpu: int | None, dtype: str, shape: Sequence[int]) -> Any: ...
def command(arguments: Sequence[str]) -> int: ...
def configure(classify: Callable[[type], Any], compiler_folders: Callable[[], list[Path]]) -> None: ...
def dtype_name(text: str) -> str: ...
def export(
    array: Any, stream: int | None, is_versioned: bool, device: tuple[int, int] | None, copy: bool | None
) -> object: ...
def part_dtypes(calls: Any) -> list[str | None]: ...
def results(
    tape: Tape, arrays: Any, numbers: Sequence[Any], is_new: Sequence[bool]
) -> list[list[tuple[str, list[int], list[int]]]]: ...
def stored_bits(dtype: str) -> int: ...
