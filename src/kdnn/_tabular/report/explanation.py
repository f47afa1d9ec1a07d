"""One search on the textbook tree, and its vote."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from kdnn import textbook
from kdnn._learning.aggregation import WeightedVote
from kdnn._tabular.io.table import InputError, Table
from kdnn._tabular.model.fitting import ModelOptions, fit_model
from kdnn._tabular.report.frames import MAX_LISTED_TIE_COUNT, NeighborLister, decode_values
from kdnn._tabular.report.summary import describe_columns, describe_missing_values
from kdnn._tabular.schema.column_roles import ColumnOptions
from kdnn._tabular.schema.column_types import CATEGORY
from kdnn._tabular.schema.coordinates import drop_incomplete_rows
from kdnn._tabular.schema.inference import infer_schema, infer_search_schema
from kdnn._tabular.schema.schema import Column, Dataset, Schema
from kdnn._utils.text import format_count, quote_all, quote_text

MAX_VALUE_COUNT = 1_000_000


class Explanation(NamedTuple):
    tree: textbook.Tree
    names: list[str]
    query: textbook.Point
    steps: list[textbook.Step]
    neighbor_table: list[list[str]]  # with its header
    conclusion: list[str]
    labels: list[str] | None  # the class of each point of the tree


def _parse_point(text: str) -> textbook.Point:
    try:
        point = tuple(map(float, text.strip("()[] ").replace(",", " ").split()))
    except ValueError:
        point = ()
    if not point or not all(map(math.isfinite, point)):
        raise InputError(f"--point must be finite numbers joined by commas, such as 3,4.5, not {quote_text(text)}.")
    return point


def _infer_numeric_schema(
    table: Table, options: ColumnOptions, dimension_count: int, messages: list[str]
) -> tuple[Schema, Dataset]:
    """Infer the roles as `predict` does. If the point has a number for every column, there is no target."""
    if options.target is None and len(table.columns) - len(options.drop) <= dimension_count + 1:
        schema, dataset = infer_search_schema(table, options, [])
        if (
            len(schema.features) == dimension_count == len(schema.list_unassigned_names())
            and "not numbers" not in schema.dropped.values()
        ):
            messages += describe_columns(schema)
            return schema, drop_incomplete_rows(table, dataset, messages)
    inference_messages: list[str] = []
    schema, dataset = infer_schema(table, None, options, inference_messages)
    indices = [index for index, column in enumerate(schema.features) if column.kind != CATEGORY]
    omitted = {column.name: "categories, which explain omits" for column in schema.features if column.kind == CATEGORY}
    schema = replace(schema, features=[schema.features[index] for index in indices], dropped=schema.dropped | omitted)
    dataset = dataset._replace(features=[dataset.features[index] for index in indices])
    messages += [
        *describe_columns(schema),
        *inference_messages,
        *describe_missing_values(schema, dataset, table.source),
    ]
    return schema, dataset


def explain_point(
    table: Table, column_options: ColumnOptions, options: ModelOptions, point: str, split: str, messages: list[str]
) -> Explanation:
    """`options` fix k, p, the weights and the scale."""
    query = _parse_point(point)
    schema, dataset = _infer_numeric_schema(table, column_options, len(query), messages)
    names, target, k = [column.name for column in schema.features], schema.target, options.k or 1
    if len(query) != len(names):
        raise InputError(
            f"--point has {format_count(len(query), 'number')}, but needs one for each of "
            f"{quote_all(names) or 'no columns'}. Complete it, or --drop columns."
        )
    if dataset.row_count * len(names) > MAX_VALUE_COUNT:
        raise InputError(f"explain shows at most {MAX_VALUE_COUNT:,} numbers. Take a sample of {table.source}.")
    if target is None:
        # The search is the same for any target.
        schema, dataset = (
            replace(schema, target=Column("", "number")),
            dataset._replace(targets=np.zeros(dataset.row_count)),
        )
    model = fit_model(schema, dataset, options)
    (batch,) = model.iterate_predictions(Dataset(list(np.array(query)[:, None]), np.zeros(0), pl.Series([0])))
    lister = NeighborLister(model)
    voters, tied_count = lister.list_voters(batch), int(lister.count_ties(batch)["count"].sum())
    listed = model.dataset.select_rows(voters.ids[: k + MAX_LISTED_TIE_COUNT])
    columns = [
        pl.Series(listed.id_label, ["" if each is None else str(each) for each in listed.ids]),
        pl.Series("point", [textbook.format_point(each) for each in model.space.compute_points(listed, 1).tolist()]),
        pl.Series("distance", [f"{distance:.4f}" for distance in voters.distances[: listed.row_count]]),
        *([pl.Series(target.name, list(map(str, decode_values(target, listed.targets))))] if target else []),
    ]
    conclusion = []
    if tied_count:
        votes = format_count(k - int(np.count_nonzero(voters.distances < voters.distances[-1])), "vote")
        conclusion.append(f"{tied_count:,} rows are tied at distance {voters.distances[-1]:.4f}, and share {votes}.")
    aggregator = model.aggregator
    if target is None:
        conclusion = ["There is no column to predict, so there is no vote."]
    elif isinstance(aggregator, WeightedVote):
        probabilities = aggregator.predict_probabilities(batch.vote.neighbors)[0]
        parts = [f"{quote_text(target.labels[c])} gets {probabilities[c]:.0%}" for c in np.flatnonzero(probabilities)]
        is_tie = np.count_nonzero(probabilities == probabilities.max()) > 1
        remark = " The tie goes to the class with the nearest member." if is_tie else ""
        conclusion.append(f"The vote, with {options.weights} weights: {', '.join(parts)}.{remark}")
    else:
        conclusion.append(f"The mean, with {options.weights} weights, of {format_count(k, 'neighbor')}.")
    conclusion += [f"Prediction: {target.name} = {decode_values(target, batch.predictions)[0]}"] if target else []
    tree = textbook.Tree(model.space.compute_points(dataset, 1).tolist(), split)
    return Explanation(
        tree=tree,
        names=names,
        query=query,
        steps=tree.nearest(query, k, options.p or 2).steps,
        neighbor_table=[[cells.name for cells in columns], *map(list, zip(*columns, strict=True))],
        conclusion=conclusion,
        labels=decode_values(target, dataset.targets).to_list() if target and target.kind == CATEGORY else None,
    )
