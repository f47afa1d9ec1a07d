"""Draw an explained search to a file, without a display."""

import warnings
from pathlib import Path

from matplotlib.figure import Figure

from kdnn._tabular.io.table import InputError
from kdnn._tabular.report.explanation import Explanation
from kdnn._utils.files import write_atomically
from kdnn.plot import _trees
from kdnn.plot._style import MissingFontWarning, label_axes


def save_search_figure(explanation: Explanation, k: int, p: float, path: str) -> list[str]:
    """Draw the search next to its tree, and return any messages about fonts."""
    if len(explanation.names) != 2:
        raise InputError(
            f"--plot draws a plane, so it needs 2 numeric columns, not {len(explanation.names)}. See --drop."
        )
    figure = Figure((12, 6), layout="constrained")
    plane_axes, tree_axes = figure.subplots(1, 2, width_ratios=[1.1, 1])
    with warnings.catch_warnings(record=True) as caught_warnings, write_atomically(path) as file:
        warnings.simplefilter("always")
        _trees.search(explanation.tree, explanation.query, k, plane_axes, p=p, labels=explanation.labels)
        label_axes(plane_axes, explanation.names)
        _trees.diagram(explanation.tree, tree_axes)
        figure.savefig(file, format=Path(path).suffix[1:].lower() or "png", dpi=130, bbox_inches="tight")
    return [str(each.message) for each in caught_warnings if each.category is MissingFontWarning]
