"""What differs between frameworks. None is imported before one of its arrays is seen."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from castiron import _native
from castiron._array import SUB_BYTE, Array, byte_shape

Allocator = Callable[[], Any]
Shape = Sequence[int]

STANDARD_NAMES = {
    "bool": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
# ml_dtypes' names. PyTorch has the same for those of 8 bits or more.
ML_NAMES = {
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e4m3fnuz": "float8_e4m3fnuz",
    "f8e5m2fnuz": "float8_e5m2fnuz",
    "f8e8m0": "float8_e8m0fnu",
    "f6e2m3": "float6_e2m3fn",
    "f6e3m2": "float6_e3m2fn",
    "f4e2m1": "float4_e2m1fn",
    "i4": "int4",
    "u4": "uint4",
}
NAMES = STANDARD_NAMES | ML_NAMES


def row_major(shape: Shape) -> tuple[int, ...]:
    strides = [1]
    for length in reversed(shape):
        strides.append(strides[-1] * max(length, 1))
    return tuple(reversed(strides[:-1]))


class Framework:
    """Any producer of DLPack. The native half reads these attributes once, and calls the methods."""

    protocol: Literal["dlpack", "numpy", "cupy"] = "dlpack"
    # Whether gradients are on, and how to tell autograd of writes to some tensors.
    autograd: tuple[Callable[[], bool], Callable[[Any], None]] | None = None
    # Makes a result of what an allocator gave, once the work that fills it is queued.
    finish: Callable[[Any], Any] | None = None

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def stream(self, gpu: int) -> int:
        """The current stream's handle, unless DLPack's C exchange API gives it."""
        return 0

    def capsule(self, array: Any, stream: int | None) -> object:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:
            return array.__dlpack__(stream=stream)

    def allocator(self, gpu: int | None, dtype: str, shape: Shape, strides: Shape) -> Allocator:
        """Makes new arrays. The strides are those of a dense array, and only a wish."""
        own = self.own_allocator(gpu, dtype, shape, strides)
        if own is not None:
            return own
        packed = byte_shape(dtype, shape)
        memory = self.own_allocator(gpu, "u8", packed, row_major(packed)) or partial(_native.Memory, gpu, packed)
        return lambda: Array(memory(), dtype, shape)

    def own_allocator(self, gpu: int | None, dtype: str, shape: Shape, strides: Shape) -> Allocator | None:
        """`None` if the framework lacks the type, or an allocator."""
        if dtype in SUB_BYTE or not hasattr(self.kind, "__dlpack_c_exchange_api__"):
            return None
        return partial(_native.allocate, self.kind, gpu, dtype, shape)


class NumPy(Framework):
    protocol: Literal["numpy", "cupy"] = "numpy"

    def __init__(self, kind: type) -> None:
        super().__init__(kind)
        self.module: Any = sys.modules[self.protocol]

    def dtype(self, name: str) -> Any:
        if name in STANDARD_NAMES:
            return self.module.dtype(STANDARD_NAMES[name])
        ml_dtypes = importlib.util.find_spec("ml_dtypes") and importlib.import_module("ml_dtypes")
        found = getattr(ml_dtypes, ML_NAMES[name], None)
        return found and self.module.dtype(found)

    def own_allocator(self, gpu: int | None, dtype: str, shape: Shape, strides: Shape) -> Allocator | None:
        if (own := self.dtype(dtype)) is None:
            return None
        if tuple(strides) == row_major(shape):
            return partial(self.module.empty, tuple(shape), own)
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        stored, back = tuple(shape[axis] for axis in order), [order.index(axis) for axis in range(len(shape))]
        return lambda: self.module.empty(stored, own).transpose(back)


class CuPy(NumPy):
    protocol = "cupy"

    def dtype(self, name: str) -> Any:
        has_bf16 = int(self.module.__version__.partition(".")[0]) >= 14
        return super().dtype(name) if name in STANDARD_NAMES or (name == "bf16" and has_bf16) else None

    def stream(self, gpu: int) -> int:
        return int(self.module.cuda.get_current_stream(gpu).ptr)

    def own_allocator(self, gpu: int | None, dtype: str, shape: Shape, strides: Shape) -> Allocator | None:
        if (allocate := super().own_allocator(gpu, dtype, shape, strides)) is None:
            return None

        def on_that_gpu() -> Any:
            with self.module.cuda.Device(gpu):
                return allocate()

        return on_that_gpu


def torch_dtype(torch: Any, dtype: str, shape: Shape) -> tuple[Any, Shape] | None:
    """PyTorch's type and shape for an array, if it has them. It counts fp4 in pairs."""
    if dtype == "f4e2m1" and shape and shape[-1] % 2 == 0:
        name, shape = "float4_e2m1fn_x2", byte_shape(dtype, shape)
    else:
        name = "" if dtype in SUB_BYTE else NAMES[dtype]
    return (getattr(torch, name), shape) if hasattr(torch, name) else None


class Torch(Framework):
    def __init__(self, kind: Any) -> None:
        super().__init__(kind)
        self.torch: Any = sys.modules["torch"]
        if kind.__torch_dispatch__ is not self.torch.Tensor.__torch_dispatch__:
            raise TypeError(f"a {kind.__name__} has no plain memory of its own; pass the tensor that it wraps")
        # The public function spends longer on finding that it was given several tensors than this does on its work.
        increment = getattr(self.torch._C, "_increment_version", self.torch.autograd.graph.increment_version)
        self.autograd = self.torch.is_grad_enabled, increment

    def stream(self, gpu: int) -> int:
        return int(self.torch.cuda.current_stream(gpu).cuda_stream)

    def capsule(self, array: Any, stream: int | None) -> object:
        return super().capsule(array.detach(), stream)

    def own_allocator(self, gpu: int | None, dtype: str, shape: Shape, strides: Shape) -> Allocator | None:
        if (found := torch_dtype(self.torch, dtype, shape)) is None:
            return None
        own, shape = found
        layout = tuple(shape), tuple(row_major(shape) if dtype in SUB_BYTE else strides)
        if gpu is None:
            # What torch.compile's own code calls. The public function takes longer than a small cast.
            return partial(self.torch._C._dynamo.guards._empty_strided_cpu, *layout, own)
        return partial(self.torch.empty_strided, *layout, dtype=own, device=self.torch.device("cuda", gpu))


class Jax(Framework):
    """JAX lends out no allocator, so it adopts castiron's memory."""

    def __init__(self, kind: type) -> None:
        super().__init__(kind)
        self.jax: Any = sys.modules["jax"]
        self.finish = self.adopt

    def adopt(self, array: Array) -> Any:
        # Without its 64-bit mode, JAX would round a result to 32 bits.
        name = NAMES[array.dtype]
        if array.dtype not in SUB_BYTE and self.jax.dtypes.canonicalize_dtype(name).name == name:
            return self.jax.numpy.from_dlpack(array)
        return Array(self.jax.numpy.from_dlpack(Array(array.bytes, "u8")), array.dtype, array.shape)


def is_from(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def framework_of(kind: type) -> Framework | None:
    """`None` if the type is no array's."""
    if is_from(kind, "torch", "Tensor"):
        return Torch(kind)
    if is_from(kind, "numpy.ma", "MaskedArray"):
        raise TypeError("a masked array would lose its mask; pass `array.filled(value)`")
    if is_from(kind, "numpy", "ndarray"):
        return NumPy(kind)
    if is_from(kind, "cupy", "ndarray"):
        return CuPy(kind)
    if is_from(kind, "jax.core", "Tracer"):
        raise TypeError("castiron needs an array's memory, which JAX's transformations hide; call it outside them")
    if is_from(kind, "jax", "Array"):
        return Jax(kind)
    return Framework(kind) if hasattr(kind, "__dlpack__") or hasattr(kind, "__dlpack_c_exchange_api__") else None


def compiler_folders() -> list[Path]:
    """Where NVIDIA's packages in this Python keep their libraries."""
    roots = [Path(entry, "nvidia") for entry in sys.path if isinstance(entry, str) and Path(entry).is_absolute()]
    return [
        folder for root in roots for pattern in ("cu*/lib", "cu*/bin", "cu*/bin/*") for folder in root.glob(pattern)
    ]
