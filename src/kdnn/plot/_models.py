"""Figures of what a model predicts, and how well."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from kdnn._learning.labels import find_class_indices
from kdnn._learning.scoring import compute_confusion_matrix
from kdnn.plot._style import (
    ACCENT_COLOR,
    GRID_COLOR,
    PALETTE,
    TEXT_COLOR,
    add_legend,
    format_label,
    get_colors,
    get_or_create_axes,
    get_text_properties,
    label_axes,
)

_GRID_SIZE = 300
_MAX_POINT_COUNT, _MAX_LEGEND_ENTRIES, _MAX_ANNOTATED_CLASSES, _MAX_TICK_COUNT = 3000, 20, 20, 50


def decision_regions(model: Any, X: Any, y: Any, ax: Axes | None = None) -> Axes:
    """Draw what a model predicts across the plane of its two features, under the rows of X.

    Parameters
    ----------
    model : a fitted classifier or regressor
    X : array_like of shape (n_samples, 2)
    y : array_like of shape (n_samples,)
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ValueError
        If X does not have two columns, or y has another length.
    """
    points, y = np.asarray(X, float), np.asarray(y)
    if points.ndim != 2 or points.shape[1] != 2 or y.shape != points.shape[:1]:
        raise ValueError(
            f"X must have 2 columns, and y a value for each row; they have shapes {points.shape}, {y.shape}."
        )
    margin = 0.08 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    xs, ys = np.linspace(points.min(axis=0) - margin, points.max(axis=0) + margin, _GRID_SIZE).T
    grid, names = np.dstack(np.meshgrid(xs, ys)).reshape(-1, 2), list(getattr(X, "columns", ()))
    predicted = model.predict(type(X)(dict(zip(names, grid.T, strict=True))) if names else grid).reshape(
        _GRID_SIZE, _GRID_SIZE
    )
    ax, shown = get_or_create_axes(ax), slice(None, None, len(points) // _MAX_POINT_COUNT + 1)
    image: dict[str, Any] = {"extent": (xs[0], xs[-1], ys[0], ys[-1]), "origin": "lower", "aspect": "auto"}
    marker_style: dict[str, Any] = {"s": 34 if len(points) < 100 else 12, "edgecolors": TEXT_COLOR, "linewidths": 0.4}
    label_axes(ax, names or "xy")
    if not hasattr(model, "classes_"):
        ax.imshow(predicted, vmin=y.min(), vmax=y.max(), alpha=0.6, **image)
        ax.figure.colorbar(
            ax.scatter(points[shown, 0], points[shown, 1], c=y[shown], vmin=y.min(), vmax=y.max(), **marker_style),
            ax=ax,
        )
        return ax
    classes = np.union1d(model.classes_, y)
    palette = ListedColormap(get_colors(len(classes)))
    ax.imshow(palette(find_class_indices(classes, predicted)), alpha=0.3, interpolation="nearest", **image)
    ax.scatter(points[shown, 0], points[shown, 1], c=palette(find_class_indices(classes, y[shown])), **marker_style)
    if len(classes) <= _MAX_LEGEND_ENTRIES:
        handles = [ax.scatter([], [], color=palette(index), **marker_style) for index in range(len(classes))]
        add_legend(ax, handles, list(map(format_label, classes)), loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def draw_errors(
    ax: Axes, curves: Mapping[str, tuple[Sequence[int], Any]], k: int, error: float, error_name: str
) -> Axes:
    """Each curve is its values of k and their errors."""
    for (name, (ks, errors)), color in zip(curves.items(), get_colors(len(curves)), strict=True):
        ax.plot(ks, errors, marker=".", color=color, label=name)
    ax.scatter(
        [k],
        [error],
        s=120,
        facecolors="none",
        edgecolors=ACCENT_COLOR,
        linewidths=2,
        zorder=3,
        label=f"chosen: k = {k}",
    )
    ax.set(xlabel="k", ylabel=error_name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(color=GRID_COLOR)
    ax.legend()
    return ax


def error_curve(model_cv: Any, ax: Axes | None = None) -> Axes:
    """Draw the held-out error against k.

    Parameters
    ----------
    model_cv : a fitted KNeighborsClassifierCV or KNeighborsRegressorCV
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ValueError
        If `model_cv` is not such an estimator.
    """
    if not hasattr(model_cv, "cv_results_"):
        raise ValueError("model_cv must be a fitted KNeighborsClassifierCV or KNeighborsRegressorCV.")
    results, scoring = model_cv.cv_results_, model_cv.scoring
    is_loss = isinstance(scoring, str) and scoring.startswith("neg_")
    default = "accuracy" if hasattr(model_cv, "classes_") else "R²"
    name = scoring.removeprefix("neg_") if is_loss else f"1 − {getattr(scoring, '__name__', scoring or default)}"
    has_several_ps, points = len(set(results["param_p"])) > 1, dict[str, list[tuple[int, float]]]()
    for each, score in zip(results["params"], results["mean_test_score"], strict=True):
        curve = (
            f"{getattr(each['weights'], '__name__', each['weights'])} weights" + has_several_ps * f", p = {each['p']}"
        )
        points.setdefault(curve, []).append((each["n_neighbors"], (not is_loss) - score))
    curves: Any = {curve: tuple(zip(*sorted(pairs), strict=True)) for curve, pairs in points.items()}
    return draw_errors(
        get_or_create_axes(ax), curves, model_cv.n_neighbors_, (not is_loss) - model_cv.best_score_, name
    )


def confusion(y: Any, predicted: Any, ax: Axes | None = None) -> Axes:
    """Draw the confusion matrix, with a row for each true class and a column for each predicted one.

    Parameters
    ----------
    y, predicted : array_like of shape (n_samples,)
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ValueError
        If the arrays are empty or differ in shape.
    """
    y, predicted = np.asarray(y), np.asarray(predicted)
    if y.ndim != 1 or y.shape != predicted.shape or not len(y):
        raise ValueError(
            f"y and predicted must be flat and equally long, not of shapes {y.shape} and {predicted.shape}."
        )
    classes, indices = np.unique(np.concatenate([y, predicted]), return_inverse=True)
    counts = compute_confusion_matrix(indices[: len(y)], indices[len(y) :], len(classes))
    return draw_confusion(get_or_create_axes(ax), counts, classes.tolist())


def draw_confusion(ax: Axes, counts: np.ndarray, classes: Sequence[object]) -> Axes:
    texts = list(map(format_label, classes))
    ax.imshow(counts, cmap="Blues", vmin=0)
    if len(classes) <= _MAX_TICK_COUNT:
        rotation: dict[str, Any] = {"rotation": 40, "ha": "right"} if sum(map(len, texts)) > 36 else {}
        ax.set_xticks(range(len(classes)), texts, **rotation, **get_text_properties(texts))
        ax.set_yticks(range(len(classes)), texts, **get_text_properties(texts))
    for (row, column), count in np.ndenumerate(counts) if len(classes) <= _MAX_ANNOTATED_CLASSES else ():
        ax.text(
            column, row, str(count), ha="center", va="center", color="white" if 2 * count > counts.max() else TEXT_COLOR
        )
    ax.set(xlabel="predicted", ylabel="true")
    return ax


def draw_predictions(ax: Axes, y_true: np.ndarray, y_predicted: np.ndarray) -> Axes:
    rows = slice(None, None, len(y_true) // _MAX_POINT_COUNT + 1)
    ax.scatter(y_true[rows], y_predicted[rows], s=12, color=PALETTE[0], alpha=0.5, linewidths=0)
    ax.axline((y_true[0], y_true[0]), slope=1, color=TEXT_COLOR, linewidth=1)
    ax.set(xlabel="true", ylabel="predicted")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.12g}"))
    ax.grid(color=GRID_COLOR)
    ax.set_axisbelow(True)
    return ax


def draw_feature_weights(ax: Axes, weights: Mapping[str, float]) -> Axes:
    names = list(map(format_label, weights))
    ax.barh(range(len(names)), list(weights.values()), color=PALETTE[0])
    ax.set_yticks(range(len(names)), names, **get_text_properties(names))
    ax.invert_yaxis()
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return ax
