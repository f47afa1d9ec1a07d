"""Exact k-NN on an NVIDIA GPU, with the results of `kdnn.KDTree` to the bit."""

from kdnn._utils.optional_imports import require_extra

require_extra("gpu", "torch", "triton", hint=" Without a GPU, use kdnn.KDTree.")

from kdnn.gpu._tree import KDTree  # noqa: E402

__all__ = ["KDTree"]
