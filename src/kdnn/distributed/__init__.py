"""Exact k-NN on Dask, for points that exceed one machine. The results are those of the local tree."""

from kdnn._utils.optional_imports import require_extra

require_extra("dask", "dask.array", "dask.dataframe", "distributed")

from kdnn.distributed._estimators import KNeighborsClassifier, KNeighborsRegressor  # noqa: E402
from kdnn.distributed._tree import KDTree  # noqa: E402

__all__ = ["KDTree", "KNeighborsClassifier", "KNeighborsRegressor"]
