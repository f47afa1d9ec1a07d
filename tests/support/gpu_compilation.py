"""Compile the Triton kernels for a named architecture, with the arguments that the library passes. Needs no GPU."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kdnn.gpu import _index, _search_kernel


def describe_type(value):
    if not isinstance(value, torch.Tensor):
        return "i32"
    return "*i1" if value.dtype == torch.bool else f"*{'fp' if value.is_floating_point() else 'i'}{8 * value.itemsize}"


def compile_kernels():
    target, compiled_kernels = GPUTarget("cuda", int(sys.argv[1]), 32), []

    def compile_launch(kernel, *arguments, grid, warmup, **keywords):
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        options = {name: values.pop(name) for name in ("num_warps", "enable_fp_fusion") if name in values}
        constants = {
            each.name: values[each.name] for each in kernel.params if each.is_constexpr or values[each.name] is None
        }
        signature = {
            name: "constexpr" if name in constants else describe_type(values[name]) for name in kernel.arg_names
        }
        compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), target, options)
        assert compiled.asm["cubin"] and (kernel.__name__ != "search_tree" or "fma.rn.f64" not in compiled.asm["ptx"])
        compiled_kernels.append(compiled)

    JITFunction.run = compile_launch
    radii, ids = torch.ones(1, dtype=torch.float64), torch.zeros((9, 40), dtype=torch.int64)
    for dtype, column_count, magnitude, p in (
        (torch.float32, 3, 1, 2),
        (torch.float64, 2, 1e-200, 2),
        (torch.float64, 16, 1, 1),
    ):
        points, order = torch.ones((9, column_count), dtype=dtype), torch.arange(9)
        queries = _index.SortedQueries(points, order, _index.MagnitudeRange(magnitude, 1))
        for segment_ids in None, order:
            _index._sort_by_key(points, segment_ids, _index._compute_statistics(points, segment_ids, 9))
        _index._mark_crowded_cells(points, order, order)
        _index.sort_rows = lambda *_, queries=queries: queries
        index = _index.build_index(points.repeat(9, 1))
        k = 33 if dtype == torch.float32 else 2
        _index.search_nearest(index, queries, p, 1.0, ids[:, :k].double(), ids[:, :k])
    _index.search_nearest(index, queries._replace(values=None, rows=index.ids), float("inf"), 1.0, radii, ids[:, :1])
    _index._launch_search(index, queries, 2, radii, _search_kernel.COUNT, None, None, None, order)
    _index._launch_search(index, queries, 2, radii, _search_kernel.LIST, radii, order, order, order)
    print(*sorted({compiled.name for compiled in compiled_kernels}))
    return compiled_kernels
