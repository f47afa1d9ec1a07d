"""Shared votes, independence of the row order, learned weights, and model files."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from support.tables import to_csv

from kdnn._learning.embeddings import Embedding
from kdnn._learning.tied_search import MergedIndex
from kdnn._tabular.model import fitting

FIXTURES = Path(__file__).parents[1] / "fixtures"
SORTED_TABLE = "sex,survived\n" + "female,no\n" * 60 + "male,no\n" * 200 + "female,yes\n" * 240 + "male,yes\n" * 40


def draw_table(rng, row_count, is_classification):
    """Few distinct values, so that most rows have duplicates and ties."""
    x, z = rng.integers(0, 5, (2, row_count))
    y = x + rng.normal(size=row_count)
    columns = {
        "x": np.where(rng.random(row_count) < 0.05, np.nan, x),
        "z": z / 10,
        "c": rng.choice(list("pqr"), row_count),
    }
    return pl.DataFrame({"id": range(row_count), **columns, "y": np.where(y > 2, "a", "b") if is_classification else y})


@settings(max_examples=10)
@given(seed=st.integers(0, 999), row_count=st.sampled_from([20, 150, 700]), is_classification=st.booleans())
def test_nothing_depends_on_the_order_of_rows_or_on_threads(run_kdnn, monkeypatch, seed, row_count, is_classification):
    monkeypatch.setattr(fitting, "_MAX_CROSS_FITTED_ROWS", 200)
    monkeypatch.setattr(fitting, "_MAX_VALIDATION_ROWS", 100)
    monkeypatch.setattr(fitting, "count_learning_rows", lambda axis_count: 300)
    rng = np.random.default_rng(seed)
    train, test = draw_table(rng, row_count, is_classification), draw_table(rng, 30, is_classification).drop("y")
    for command in (
        "predict a.csv b.csv --neighbors" + " --probabilities" * is_classification,
        "evaluate a.csv --folds 3 --target y",
    ):
        expected = run_kdnn(f"{command} --workers 1", a=train.write_csv(), b=test.write_csv())
        assert expected.status == 0
        assert run_kdnn(f"{command} --workers 3", a=train[rng.permutation(row_count)].write_csv()) == expected


def compute_shared_mean(distances, targets, k, weighting):
    ordered = np.sort(distances)
    is_nearer, is_tied = distances < ordered[k - 1], distances == ordered[k - 1]
    votes = is_nearer + is_tied * (k - is_nearer.sum()) / is_tied.sum()
    weights = np.ones(len(votes))
    if weighting == "distance":
        weights = distances == 0 if ordered[0] == 0 else 1 / distances
    elif weighting == "triangular" and ordered[0] < (bandwidth := ordered[min(k, len(votes) - 1)]):
        weights = 1 - distances / bandwidth
    return np.average(targets, weights=votes * weights)


@given(
    st.integers(0, 999),
    st.sampled_from([2, 4, 30]),
    st.integers(1, 12),
    st.sampled_from(["uniform", "distance", "triangular"]),
)
def test_shared_votes_equal_brute_force(seed, value_count, k, weighting):
    rng = np.random.default_rng(seed)
    points, targets = rng.integers(0, value_count, (60, 3)), rng.random(60)
    distances = np.abs(points[:, None] - points).sum(axis=2)
    # The scale makes equal distances differ by rounding.
    index = MergedIndex(points / 10, targets, None, Embedding(1), 1)
    ((_, vote),) = index.iterate_votes(points / 10, k, weighting)
    offsets, groups, weights, _ = vote.neighbors
    actual = np.add.reduceat(weights * index.group_targets[groups], offsets[:-1]) / np.add.reduceat(
        weights, offsets[:-1]
    )
    assert_allclose(actual, [compute_shared_mean(row, targets, k, weighting) for row in distances])
    expected = [compute_shared_mean(np.delete(distances[i], i), np.delete(targets, i), k, weighting) for i in range(60)]
    losses = index.compute_leave_one_out_losses(np.arange(60), points / 10, [1, k], [weighting])
    assert_allclose(losses[:, 1, 0, 0], np.square(expected - targets), atol=1e-12)


def test_tied_rows_share_the_vote_and_are_listed(run_kdnn):
    files = {"a": SORTED_TABLE, "b": "sex\nfemale\nmale\n"}
    assert run_kdnn("predict a.csv b.csv", **files).rows[1:] == [["1", "yes"], ["2", "no"]]
    header, row, _ = run_kdnn("predict a.csv b.csv -k 2 --neighbors --probabilities").rows
    cells = dict(zip(header, row, strict=True))
    assert float(cells["probability_yes"]) == pytest.approx(0.8) and cells["neighbor_2_id"] == "2"
    assert (cells["tied_count"], cells["tied_labels"]) == ("300", "no: 60; yes: 240")
    assert cells["tied_ids"].split("; ")[59:61] == ["60", "261"]


def test_explain_shows_the_tied_rows(run_kdnn):
    output = run_kdnn("explain a.csv --point 0 -k 2", a="x,y\n0.5,a\n1,b\n-1,b\n1,a\n7,b\n").out
    assert "3 rows are tied at distance 1.0000, and share 1 vote" in output and "'a' gets 67%" in output
    assert len(re.findall(r"\) +1\.0000 +[ab]", output)) == 3


@pytest.fixture
def tables_with_noise_columns(rng):
    x = rng.random((900, 10))
    frame = pl.DataFrame(x).with_columns(y=np.where(np.hypot(x[:, 3] - 0.5, x[:, 7] - 0.5) < 0.4, "in", "out"))
    return {"a": frame[:600].write_csv(), "b": frame[600:].write_csv()}


def test_learned_weights_ignore_noise_columns(run_kdnn, tables_with_noise_columns):
    learned, plain = (
        json.loads(run_kdnn(f"evaluate a.csv b.csv --json {flags}", **tables_with_noise_columns).out)
        for flags in ("", "--no-learning")
    )
    assert learned["score"] > 0.93 and plain["score"] < 0.85 and plain["feature_weights"] is None
    assert learned["feature_weights"]["column_3"] + learned["feature_weights"]["column_7"] > 0.8


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-k 6 --weights epanechnikov --p 3", "p = 3, with learned weights.*k = 6, epanechnikov"),
        ("--metric manhattan", "manhattan, with learned weights"),
        ("--scale robust", "p = 2, robust scaling\n"),
    ],
)
def test_explicit_flags_win(run_kdnn, tables_with_noise_columns, flags, expected):
    assert re.search(expected, run_kdnn(f"fit a.csv -o model {flags}", **tables_with_noise_columns).err, re.DOTALL)


def test_a_model_with_learned_weights_gives_the_same_bytes(run_kdnn, tables_with_noise_columns):
    assert "with learned weights" in run_kdnn("fit a.csv -o model", **tables_with_noise_columns).err
    flags = "b.csv --target y --probabilities --neighbors"
    assert run_kdnn("predict model b.csv --probabilities --neighbors").rows == run_kdnn(f"predict a.csv {flags}").rows
    with np.load("model") as archive:
        metadata = json.loads(archive["facts"].tobytes())
        assert archive["kdnn_model_version"] == 2 and {"scaling_columns", "scaling_maps", "scaling_terms"} <= set(
            archive
        )
    assert set(metadata["codings"][0]) == {"kept", "fill", "centre", "spread"}
    assert {"name", "kind", "style", "unit", "keys", "spellings"} <= set(metadata["schema"]["target"])
    assert {"had_header", "id", "names", "dropped"} <= set(metadata["schema"]) and "rows_asked" in metadata["choice"]


@pytest.mark.parametrize("is_classification", [True, False])
def test_scores_on_pure_noise_are_at_chance(run_kdnn, rng, is_classification):
    reported, evaluated, warning_count = [], [], 0
    for _ in range(6):
        y = rng.choice(["a", "b"], 300) if is_classification else rng.normal(size=300)
        summary = run_kdnn(
            "fit a.csv -o model", a=pl.DataFrame(rng.random((300, 25))).with_columns(target=y).write_csv()
        ).err
        reported.append(float(re.search(r"leave-one-out: \S+ (\S+);", summary)[1]))
        evaluated.append(json.loads(run_kdnn("evaluate a.csv --json --folds 2").out)["score"])
        warning_count += "no better than the baseline" in summary
    assert max(np.mean(reported), np.mean(evaluated)) < (0.54 if is_classification else 0.01) and warning_count >= 5


def test_balanced_class_weights_find_a_rare_class(run_kdnn, rng):
    is_rare = rng.random(1500) < 0.04
    table = to_csv(a=rng.normal(1.2 * is_rare), b=rng.random(1500), label=np.where(is_rare, "rare", "common"))
    plain, balanced = (
        json.loads(run_kdnn(f"evaluate a.csv --json --folds 3 {flags}", a=table).out)
        for flags in ("", "--class-weight balanced")
    )
    assert plain["classes"][1]["recall"] < 0.1 and balanced["classes"][1]["recall"] > 0.45
    assert balanced["balanced_accuracy"] == pytest.approx(np.mean([each["recall"] for each in balanced["classes"]]))
    run_kdnn("evaluate a.csv --target a --class-weight balanced").assert_rejected("needs classes")


@pytest.mark.parametrize("name", ["mixed", "haversine", "mahalanobis", "cosine"])
def test_models_of_format_1_give_their_predictions(run_kdnn, name):
    with zipfile.ZipFile(FIXTURES / "models-0.1.0.zip") as archive:
        archive.extractall()
    actual, expected = pl.read_csv(run_kdnn(f"predict {name}.kdnn test.csv").out.encode()), pl.read_csv(f"{name}.csv")
    assert_frame_equal(actual, expected, rel_tol=1e-12, abs_tol=0)
