"""Dot products of 16-bit integers, of which x86 computes twice as many per instruction as of float32.

Each pair of integers is stored in the bits of one float32, so that the scan's tiles have one type.
"""

import math
from typing import Any

import numpy as np

from kdnn._kernels.compiler.cpu_features import HAS_AVX2, HAS_AVX512
from kdnn._kernels.compiler.decorators import codegen, inline_function, intrinsic, ir, types
from kdnn._kernels.protocols import Vector
from kdnn._kernels.simd.vector import reinterpret

HAS_INT16_PRODUCTS = HAS_AVX2
# Vectors are scaled to this Euclidean norm, so that no coordinate overflows 16 bits, and no sum of products 32.
QUANTIZED_NORM = 32000.0
# Adding this to a float32 of magnitude below 2**22 leaves the nearest integer in the low bits.
_ROUNDING_OFFSET = 1.5 * 2.0**23


@inline_function
def compute_quantization_margin(dimension_count: int) -> float:
    """Return the maximum error of 2 q.x from rounding to integers, relative to |q|^2 + |x|^2.

    Rounding moves each vector by at most e = sqrt(dimension_count) / (2 QUANTIZED_NORM) of its norm, and therefore
    2 q.x by (2e + e^2) 2|q||x|.
    """
    return 1.03 * math.sqrt(dimension_count) / QUANTIZED_NORM


@inline_function
def round_to_int16(values: Vector) -> Vector:
    """Return the nearest integers in the low 16 bits of each 32-bit lane."""
    return reinterpret(values + _ROUNDING_OFFSET, np.int32) & 0xFFFF


@intrinsic
def add_pair_products(pairs: Any, pair: Any, totals: Any) -> Any:
    """To each lane's int32 total, add the dot product of that lane's pair in `pairs` with the scalar `pair`."""
    width, name = (16, "llvm.x86.avx512.pmaddw.d.512") if HAS_AVX512 else (8, "llvm.x86.avx2.pmadd.wd")
    factor_type, sum_type = ir.VectorType(ir.IntType(16), 2 * width), ir.VectorType(codegen.I32, width)

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not HAS_INT16_PRODUCTS:
            return arguments[2]
        other = codegen.emit_broadcast(context, builder, arguments[1], pair, codegen.VectorType(types.float32, width))
        sums = []
        for start in range(0, pairs.width, width):
            factors = [codegen.emit_slice(builder, arguments[0], start, width), other]
            sums.append(codegen.emit_call(builder, name, sum_type, [builder.bitcast(f, factor_type) for f in factors]))
        while len(sums) > 1:
            order = codegen.make_constant(range(2 * sums[0].type.count))
            sums = [builder.shuffle_vector(low, high, order) for low, high in zip(sums[::2], sums[1::2], strict=True)]
        return builder.bitcast(builder.add(builder.bitcast(arguments[2], sums[0].type), sums[0]), arguments[2].type)

    return totals(pairs, pair, totals), emit_code
