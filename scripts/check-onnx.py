#!/usr/bin/env python3
"""Compares the affine quantisers with ONNX's reference implementation, and exits with 0 if every bit agrees.

Needs cargo, onnx, numpy and ml_dtypes. CASTIRON_DEVICES chooses the devices, as for the tests.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt
from onnx import helper
from onnx.reference import ReferenceEvaluator

Array = npt.NDArray[Any]

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]
# With the least value, and one past the greatest.
INTEGERS = {np.int8: (-128, 128), np.uint8: (0, 256), ml_dtypes.int4: (-8, 8), ml_dtypes.uint4: (0, 16)}
SHAPE = (3, 10, 13)
OPSET = 23
# An axis, or None for one scale, and a block size. Some blocks leave a short last one.
GROUPS = [(None, 0), (0, 0), (1, 0), (2, 0), (0, 2), (1, 4), (1, 5), (2, 4)]


def run(operator: str, inputs: list[Array], **attributes: Any) -> Array:
    names = [f"input{index}" for index in range(len(inputs))]
    node = helper.make_node(operator, names, ["output"], **attributes)
    results = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, dict(zip(names, inputs, strict=True)))
    return np.asarray(next(iter(results)))


def spell(array: Array) -> dict[str, Any]:
    patterns = array.reshape(-1).view(f"u{array.itemsize}")
    return {"dtype": array.dtype.name, "shape": array.shape, "data": patterns.tolist()}


def case(rng: np.random.Generator, real: Any, integer: Any, axis: int | None, block_size: int) -> dict[str, Any]:
    scale_shape = [] if axis is None else [SHAPE[axis]]
    if block_size:
        scale_shape = [-(-length // block_size) if index == axis else length for index, length in enumerate(SHAPE)]
    low, high = INTEGERS[integer]
    # Powers of two and halves make ties, and the spread reaches past both limits.
    scales = np.where(rng.random(scale_shape) < 0.5, 0.25, rng.uniform(0.05, 1, scale_shape)).astype(real)
    x = rng.normal(0, (high - low) / 4, SHAPE)
    x = np.where(rng.random(SHAPE) < 0.5, np.round(x * 8) / 8, x).astype(real)
    points = [np.asarray(rng.integers(low, high, scale_shape)).astype(integer)][: rng.integers(2)]

    how = {"axis": axis or 0, "block_size": block_size}
    element = helper.np_dtype_to_tensor_dtype(np.dtype(integer))
    quantized = run("QuantizeLinear", [x, scales, *points], output_dtype=element, **how)
    dequantized = run("DequantizeLinear", [quantized, scales, *points], **how)
    arrays = {"x": x, "scales": scales, "quantized": quantized, "dequantized": dequantized}
    return {
        **how,
        **{name: spell(array) for name, array in arrays.items()},
        "zero_points": next(map(spell, points), None),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--one-in", type=int, default=1, metavar="N", help="run a random Nth of the cases")
    options = parser.parse_args()
    if options.seed < 0 or options.one_in < 1:
        parser.error("the seed cannot be negative, and N must be at least 1")

    rng = np.random.default_rng(options.seed)
    cases = [case(rng, real, integer, *group) for real, integer, group in itertools.product(FLOATS, INTEGERS, GROUPS)]
    sample = [cases[index] for index in rng.permutation(len(cases))[:: options.one_in]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cases.json")
        path.write_text(json.dumps(sample))
        result = subprocess.run(
            ["cargo", "test", "--workspace", "--test=quant", "--", "agrees_with_onnx", "--ignored", "--nocapture"],
            cwd=Path(__file__).resolve().parent.parent,
            env={**os.environ, "CASTIRON_ONNX_CASES": str(path)},
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
    print(result.stdout, end="")
    return 0 if result.returncode == 0 and f"{len(sample)} cases agree" in result.stdout else 1


if __name__ == "__main__":
    sys.exit(main())
