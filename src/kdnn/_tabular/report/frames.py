"""Predictions and neighbors as the tables that users get."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from kdnn._learning.aggregation import WeightedVote
from kdnn._learning.batching import iterate_within
from kdnn._learning.searcher import build_tree_searcher
from kdnn._neighborhoods import Neighborhoods, create_from_entries, exclude_query_ids, expand_row_indices, from_matrices
from kdnn._search.nearest import remove_self_matches
from kdnn._tabular.model.feature_space import FeatureSpace
from kdnn._tabular.model.model import Model, PredictionBatch, Progress, iterate_batches
from kdnn._tabular.model.preprocessing import count_axes
from kdnn._tabular.schema.column_types import CATEGORY, DATE
from kdnn._tabular.schema.schema import Column, Dataset

MAX_LISTED_TIE_COUNT = 100


def create_frame(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """A user's name can collide with a generated one, as a target named "row" does."""
    named_columns: dict[str, pl.Series] = {}
    for cells in columns:
        name = cells.name
        while name in named_columns:
            name += "_"
        named_columns[name] = cells
    return pl.DataFrame(named_columns)


def decode_values(column: Column, values: np.ndarray, labels: pl.Series | None = None) -> pl.Series:
    """`labels` are those of the column, if the caller has already converted them."""
    if column.kind == CATEGORY:
        return (pl.Series(column.labels) if labels is None else labels).gather(values).rename(column.name)
    if column.kind == DATE:
        times = pl.Series(np.round(values * 86400) * 1000, nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("ms"))
        return times.dt.strftime("%Y-%m-%d %H:%M:%S").rename(column.name)
    return pl.Series(column.name, values)


class NeighborLister:
    """Expands the groups that voted into training rows, in order of (distance, id)."""

    def __init__(self, model: Model) -> None:
        self.model, ids = model, model.dataset.ids
        # Shorter text first puts numbers in their order.
        keys = (
            pl.DataFrame({"length": ids.str.len_bytes(), "id": ids}) if ids.dtype == pl.String else ids.to_frame("id")
        )
        keys = keys.with_columns(target=model.dataset.targets)
        self._rows_by_id = keys.select(pl.arg_sort_by(keys.columns)).to_series().to_numpy()
        # Positions in `_rows_by_id`, group by group.
        self._members = np.argsort(model.index.row_groups[self._rows_by_id], kind="stable")
        self._group_counts = model.index.group_counts.astype(np.int64)
        self._group_starts = np.cumsum(self._group_counts) - self._group_counts

    def list_voters(self, batch: PredictionBatch) -> Neighborhoods:
        """Return at least the first k + MAX_LISTED_TIE_COUNT rows that vote for each query."""
        offsets, groups = batch.vote.neighbors[:2]
        queries = expand_row_indices(offsets)
        is_voter = np.arange(len(groups)) - offsets[queries] < batch.vote.voter_counts[queries]
        counts = np.minimum(self._group_counts[groups], self.model.parameters.k + MAX_LISTED_TIE_COUNT) * is_voter
        entries = np.repeat(np.arange(len(groups)), counts)
        members = self._members[
            np.arange(len(entries)) + (self._group_starts[groups] - np.cumsum(counts) + counts)[entries]
        ]
        lists = create_from_entries(len(offsets) - 1, queries[entries], members, batch.vote.distances[entries], True)
        return Neighborhoods(lists.offsets, self._rows_by_id[lists.ids], lists.distances)

    def count_ties(self, batch: PredictionBatch) -> pl.DataFrame:
        """Return the groups at the k-th distance, with their query, for the queries that have more than k voters."""
        offsets, groups = batch.vote.neighbors[:2]
        queries, last_entries = expand_row_indices(offsets), offsets[:-1] + batch.vote.voter_counts - 1
        distances, last_distances = batch.vote.distances, batch.vote.distances[last_entries][queries]
        has_tie = (
            np.bincount(queries, self._group_counts[groups] * (distances <= last_distances)) > self.model.parameters.k
        )
        is_tied = (distances == last_distances) & has_tie[queries]
        targets, counts = self.model.index.group_targets[groups[is_tied]], self._group_counts[groups[is_tied]]
        return pl.DataFrame({"query": queries[is_tied], "count": counts, "target": targets})

    def describe_ties(self, batch: PredictionBatch, voters: Neighborhoods) -> list[pl.Series]:
        """Return the columns tied_count, tied_labels and tied_ids, which are null where exactly k rows vote."""
        ties, target = self.count_ties(batch), replace(self.model.target, name="target")
        if target.kind == CATEGORY:
            ties = ties.group_by("query", "target").agg(pl.sum("count")).sort("query", "target")
            texts = decode_values(target, ties["target"].to_numpy()) + ": " + ties["count"].cast(pl.String)
            ties = (
                ties.with_columns(labels=texts).group_by("query").agg(pl.sum("count"), pl.col("labels").str.join("; "))
            )
        else:
            mean = (pl.col("target") * pl.col("count")).sum() / pl.sum("count")
            ties = ties.group_by("query").agg(pl.sum("count"), mean)
            ties = ties.with_columns(labels="mean " + decode_values(target, ties["target"].to_numpy()).cast(pl.String))
        queries = expand_row_indices(voters.offsets)
        is_last = voters.distances == voters.distances[voters.offsets[1:] - 1][queries]
        ids = pl.DataFrame({"query": queries[is_last], "ids": self.model.dataset.ids.gather(voters.ids[is_last])})
        ids = ids.group_by("query").agg(pl.col("ids").head(MAX_LISTED_TIE_COUNT).cast(pl.String).str.join("; "))
        frame = pl.DataFrame({"query": np.arange(len(voters))})
        frame = frame.join(ties.join(ids, "query"), "query", "left", maintain_order="left")
        return [frame[name].rename(f"tied_{name}") for name in ("count", "labels", "ids")]


def iterate_prediction_frames(
    model: Model, dataset: Dataset, has_probabilities: bool, has_neighbors: bool, progress: Progress
) -> Iterator[pl.DataFrame]:
    target, k, labels = model.target, model.parameters.k, pl.Series(model.target.labels, dtype=pl.String)
    lister, aggregator = NeighborLister(model) if has_neighbors else None, model.aggregator
    has_ties = lister is not None and any(len(lister.count_ties(batch)) for batch in model.iterate_predictions(dataset))
    outputs_per_row = has_probabilities * len(labels) + has_neighbors * 3 * k + has_ties * MAX_LISTED_TIE_COUNT
    for batch in model.iterate_predictions(dataset, progress, outputs_per_row):
        columns = [batch.dataset.ids.rename(batch.dataset.id_label), decode_values(target, batch.predictions, labels)]
        if has_probabilities and isinstance(aggregator, WeightedVote):
            probabilities = aggregator.predict_probabilities(batch.vote.neighbors, model.index.workers)
            columns += [
                pl.Series(f"probability_{label}", values) for label, values in zip(labels, probabilities.T, strict=True)
            ]
        if lister is not None:
            voters = lister.list_voters(batch)
            for rank in range(k):
                entries, prefix = voters.offsets[:-1] + rank, f"neighbor_{rank + 1}"
                columns += [
                    model.dataset.ids.gather(voters.ids[entries]).rename(f"{prefix}_id"),
                    pl.Series(f"{prefix}_distance", voters.distances[entries]),
                    decode_values(target, model.dataset.targets[voters.ids[entries]], labels).rename(f"{prefix}_label"),
                ]
            columns += lister.describe_ties(batch, voters) if has_ties else []
        yield create_frame(columns)


def iterate_neighbor_frames(
    space: FeatureSpace,
    dataset: Dataset,
    queries: Dataset | None,
    k: int,
    radius: float | None,
    workers: int | None,
    progress: Progress,
) -> Iterator[pl.DataFrame]:
    """Without `queries`, list each row's nearest other rows."""
    points = space.compute_points(dataset, workers)
    searcher = build_tree_searcher(space.create_embedding(points), points, workers)

    def to_frame(query_ids: pl.Series, lists: Neighborhoods) -> pl.DataFrame:
        rows = expand_row_indices(lists.offsets)
        ranks, neighbor_ids = np.arange(1, len(rows) + 1) - lists.offsets[rows], dataset.ids.gather(lists.ids)
        return pl.DataFrame(
            {"query": query_ids.gather(rows), "rank": ranks, "neighbor": neighbor_ids, "distance": lists.distances}
        )

    for start, batch in iterate_batches(queries or dataset, 4 * k + count_axes(space.encoders), "Searching", progress):
        points = space.compute_points(batch, workers)
        if radius is None:
            result = searcher.find_nearest(points, k + (queries is None), workers)
            if queries is None:
                result = remove_self_matches(result, np.arange(start, start + len(points)), workers)
            yield to_frame(batch.ids, from_matrices(*result))
            continue
        done_count = 0
        for lists in iterate_within(searcher, points, radius, workers):
            yield to_frame(
                batch.ids[done_count:], exclude_query_ids(lists, start + done_count) if queries is None else lists
            )
            done_count += len(lists)
