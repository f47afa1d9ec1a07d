"""What was inferred and how well the model predicts, as lines of text and small tables."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from kdnn._tabular.schema.column_roles import CLASSIFY
from kdnn._tabular.schema.column_types import CATEGORY, DATE
from kdnn._tabular.schema.schema import Column, Dataset, Schema
from kdnn._utils.text import format_count, join_items, quote_all, quote_text

if TYPE_CHECKING:
    from kdnn._tabular.model.model import Model

_MAX_LISTED_FEATURES = 40


def format_score(value: float | None) -> str:
    return "n/a" if value is None else f"{round(value, 3) + 0:.3f}"


def format_number(value: float, digit_count: int = 4) -> str:
    """Round to `digit_count` significant digits, but keep all before the point: 39,150 and not 3.915e+04."""
    if not 1e-4 <= abs(value) < 1e15:
        return f"{value:.{digit_count}g}"
    text = f"{value:,.{max(digit_count - 1 - math.floor(math.log10(abs(value))), 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _describe_type(column: Column) -> str:
    if column.kind == CATEGORY:
        return "categories"
    if column.kind == DATE:
        return f"{column.format} dates".strip()
    unit = f" in {column.currency}{column.unit}" if column.currency or column.unit else ""
    return f"numbers{unit}{' with a decimal comma' if column.format == 'comma' else ''}"


def describe_columns(schema: Schema) -> list[str]:
    lines = []
    if schema.target:
        detail = f"{len(schema.target.keys):,} classes" if schema.task == CLASSIFY else _describe_type(schema.target)
        lines.append(f"target: {quote_text(schema.target.name)} ({schema.task}, {detail})")
    lines.append(f"id: {quote_text(schema.id_name)}" if schema.id_name else "id: none, so rows are numbered from 1")
    names_by_role: dict[str, list[str]] = {}
    for index, column in enumerate(schema.features):
        role = ("latitude", "longitude")[index] if schema.is_geographic else f"features ({_describe_type(column)})"
        names_by_role.setdefault(role, []).append(column.name)
    lines += [f"{role}: {quote_all(names, _MAX_LISTED_FEATURES)}" for role, names in names_by_role.items()]
    if schema.dropped:
        lines.append(
            "dropped: " + join_items(f"{quote_text(name)} ({reason})" for name, reason in schema.dropped.items())
        )
    return lines


def describe_missing_values(schema: Schema, dataset: Dataset, source: str) -> list[str]:
    columns = zip(schema.features, dataset.features, strict=True)
    counts = {column.name: np.count_nonzero(np.isnan(values)) for column, values in columns if column.kind != CATEGORY}
    details = join_items(f"{count:,} in {quote_text(name)}" for name, count in counts.items() if count)
    total = format_count(int(sum(counts.values())), "cell")
    return [f"{source}: filled {total} with the training median: {details}"] if details else []


def get_score_name(task: str, is_balanced: bool = False) -> str:
    return "R²" if task != CLASSIFY else "balanced accuracy" if is_balanced else "accuracy"


def _compare_with_baseline(task: str, score: float | None, baseline: float | None, is_balanced: bool = False) -> str:
    prediction = "the commonest class" if task == CLASSIFY else "the mean"
    name = get_score_name(task, is_balanced)
    return f"{name} {format_score(score)}; always guessing {prediction} gives {format_score(baseline)}"


def _warn_if_no_better(
    task: str, score: float | None, baseline: float | None, row_count: int, is_balanced: bool
) -> list[str]:
    """A difference within two standard errors can be chance."""
    if score is None or baseline is None:
        return []
    margin = 2 * math.sqrt(baseline * (1 - baseline) / row_count) if task == CLASSIFY else 4 / row_count
    if score - max(baseline, 0) > margin:
        return []
    hint = (
        " If a class is rare, try --class-weight balanced."
        if task == CLASSIFY and baseline > 0.75 and not is_balanced
        else ""
    )
    return [f"This is no better than the baseline{', beyond chance' if score > baseline else ''}.{hint}"]


def rank_features(model: Model) -> list[tuple[str, float]]:
    pairs = zip((column.name for column in model.schema.features), model.parameters.importances, strict=False)
    return sorted(pairs, key=lambda pair: -pair[1])


def describe_parameters(model: Model, includes_score: bool = True) -> list[str]:
    parameters, options, task = model.parameters, model.space.options, model.schema.task
    lines, metric = [], f"p = {options.p:g}" if options.metric == "minkowski" else options.metric
    if parameters.importances:
        weights = join_items(
            f"{quote_text(name)} {weight:.0%}" for name, weight in rank_features(model) if weight >= 0.005
        )
        lines.append(f"distance: {metric}, with learned weights: {weights}")
    elif options.metric != "haversine":
        scale = "range" if model.space.scaling else options.scale
        remark = "; learned weights did not help" if parameters.has_tried_learning else ""
        lines.append(f"distance: {metric}, {'no' if scale == 'none' else scale} scaling{remark}")
    balance = ", balanced classes" if parameters.class_weight else ""
    rows = format_count(model.dataset.row_count, "row")
    lines.append(f"k = {parameters.k}, {parameters.weights} weights{balance}, from {rows}")
    if includes_score and parameters.score is not None:
        row_count, scores = parameters.scored_row_count, (parameters.score, parameters.baseline)
        sample = f" on {row_count:,} rows" if model.dataset.row_count > row_count else ""
        lines.append(f"leave-one-out{sample}: {_compare_with_baseline(task, *scores, bool(balance))}")
        lines += _warn_if_no_better(task, *scores, row_count, bool(balance))
    return lines


def describe_scores(metrics: dict[str, Any], is_balanced: bool) -> list[str]:
    task, row_count, scores = metrics["task"], metrics["rows_scored"], (metrics["score"], metrics["baseline"])
    method = f"{metrics['folds']} folds" if metrics["folds"] else "a test table"
    lines = [f"On {method} of {format_count(row_count, 'row')}: {_compare_with_baseline(task, *scores)}"]
    if task == CLASSIFY:
        balanced_scores = metrics["balanced_accuracy"], 1 / sum(bool(each["rows"]) for each in metrics["classes"])
        lines.append("Balanced accuracy {}; any constant guess gives {}".format(*map(format_score, balanced_scores)))
        scores = balanced_scores if is_balanced else scores
    else:
        lines.append(f"RMSE {format_number(metrics['rmse'])}, MAE {format_number(metrics['mae'])}")
    if "rows_without_twin" in metrics:
        rows, score = format_count(metrics["rows_without_twin"], "row"), format_score(metrics["score_without_twins"])
        lines.append(f"Rows repeat. On the {rows} with no duplicate in training: {get_score_name(task)} {score}")
    return lines + _warn_if_no_better(task, *scores, row_count, is_balanced)


def create_score_tables(metrics: dict[str, Any]) -> dict[str, list[list[str]]]:
    """Return rows of cells, the header first, by title."""
    if metrics["task"] != CLASSIFY:
        return {}
    classes = metrics["classes"]
    rows = [[c["class"], format_score(c["precision"]), format_score(c["recall"]), str(c["rows"])] for c in classes]
    tables = {"By class": [["class", "precision", "recall", "rows"], *rows]}
    if metrics["confusion"]:
        labels = [each["class"] for each in classes]
        rows = [[label, *map(str, counts)] for label, counts in zip(labels, metrics["confusion"], strict=True)]
        tables["Confusion matrix"] = [["true \\ predicted", *labels], *rows]
    return tables
