"""Figures of the method and of its results. Each function takes `ax=`, and returns the axes that it drew on."""

from kdnn._utils.optional_imports import require_extra

require_extra("plot", "matplotlib")

from kdnn.plot._models import confusion, decision_regions, error_curve  # noqa: E402
from kdnn.plot._trees import diagram, partition, search, unit_balls  # noqa: E402

__all__ = ["confusion", "decision_regions", "diagram", "error_curve", "partition", "search", "unit_balls"]
