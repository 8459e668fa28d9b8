"""Sends NumPy arrays through the library built from main.rs and checks what comes back: check.py LIBRARY."""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

FRESH, USED = b"dltensor_versioned", b"used_dltensor_versioned"

python = ctypes.pythonapi
python.PyCapsule_GetPointer.argtypes = python.PyCapsule_SetName.argtypes = [ctypes.py_object, ctypes.c_char_p]
python.PyCapsule_GetPointer.restype = ctypes.c_void_p
python.PyCapsule_New.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
python.PyCapsule_New.restype = ctypes.py_object

library = ctypes.CDLL(sys.argv[1])
library.cast.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
library.cast.restype = ctypes.c_void_p


class Result:
    """Offers a tensor to `from_dlpack`, which then owns it."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer

    def __dlpack__(self, **_: object) -> Any:
        return python.PyCapsule_New(self.pointer, FRESH, None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)


def cast(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    capsule = array.__dlpack__(max_version=(1, 1))
    pointer = python.PyCapsule_GetPointer(capsule, FRESH)
    python.PyCapsule_SetName(capsule, USED)
    result = library.cast(pointer, dtype.encode())
    if not result:
        raise ValueError(f"castiron refused {array.dtype} to {dtype}")
    return np.from_dlpack(Result(result))


def main() -> None:
    names = ["bool", "float16", "float32", "float64"] + [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]
    checks = 0
    for source in names:
        whole = np.arange(120).reshape(4, 5, 6).astype(source)
        for view in (whole, whole.T, whole[::-1, 1::2, ::-3], whole[1, 2, 3, ...], whole[:0]):
            for target in names:
                np.testing.assert_array_equal(cast(view, target), view.astype(target), strict=True)
                checks += 1

    original = np.arange(6.0)
    references = sys.getrefcount(original)
    same = cast(original, "float64")
    assert np.shares_memory(same, original), "a cast to the same type should not copy"
    assert not same.flags.writeable
    del same
    assert sys.getrefcount(original) == references, "castiron should have called NumPy's deleter"
    print(f"{checks} casts agree with NumPy {np.__version__}")


if __name__ == "__main__":
    main()
