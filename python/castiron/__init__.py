"""Cast, clip, reduce, quantise and fuse the arrays of PyTorch, NumPy, JAX and CuPy, with the same bits on every device.

Arrays go in without a copy, and the same kind comes out, on the same device and stream.
"""

from castiron import nn
from castiron._array import Array
from castiron._expr import Expr, Over
from castiron._fuse import fuse
from castiron._native import __version__ as __version__
from castiron._operations import cast, clip, quantize
from castiron._quantized import Quantized
from castiron._scheme import Scheme

__all__ = ["Array", "Expr", "Over", "Quantized", "Scheme", "cast", "clip", "fuse", "nn", "quantize"]
