"""Objects that a release pickles, and the results that every later release must give for them.

Run this file with a release on the path to write its fixture: `python release_fixtures.py OUTPUT.zip`.
"""

import io
import pickle
import sys
import zipfile

import numpy as np
import pandas as pd
import scipy.sparse

import kdnn

# Irrational multiples modulo 1 need no random generator, whose stream could change between NumPy versions.
POINTS, QUERIES = np.split(np.arange(1, 73)[:, None] ** 2 * np.sqrt([2, 3]) % 1 + 0.1, [60])
LABELS = np.array(["b", "a", "ccc"])[np.arange(60) * 7 % 11 % 3]
TARGETS = POINTS @ [3.0, -1.0]
METRICS = {
    "euclidean": {},
    "manhattan": {"p": 1},
    "chebyshev": {"metric": "chebyshev"},
    "minkowski": {"p": 3},
    "weighted": {"p": 1.5, "metric_params": {"w": [1, 3]}},
    "seuclidean": {"metric": "seuclidean", "metric_params": {"V": np.array([0.5, 2])}},
    "mahalanobis": {"metric": "mahalanobis", "metric_params": {"VI": np.array([[2, 0.5], [0.5, 1]])}},
    "cosine": {"metric": "cosine"},
    "haversine": {"metric": "haversine"},
    "canberra": {"metric": "canberra"},
}


def make_objects():
    neighbors, updated = kdnn.neighbors, kdnn.KDTree(POINTS[:50].astype(np.float32), 7, boxsize=[2, 0], workers=2)
    updated.insert(POINTS[50:].astype(np.float32))
    updated.remove([3, 55])
    textbook_tree = kdnn.textbook.Tree(POINTS.tolist(), "variance")
    frame, two_labels = pd.DataFrame(POINTS, columns=["u", "v"]), np.column_stack([LABELS, LABELS[::-1]])
    return {
        "tree": kdnn.KDTree(POINTS),
        "updated_tree": updated,
        "neighborhoods": updated.query_within(QUERIES, 0.3),
        "textbook_tree": textbook_tree,
        "textbook_result": textbook_tree.nearest(QUERIES[0], 3),
        "sklearn_tree": neighbors.KDTree(POINTS, metric="manhattan"),
        "weighted_sklearn_tree": neighbors.KDTree(POINTS, p=3, w=[1, 2]),
        **{f"searcher_{name}": neighbors.NearestNeighbors(**each).fit(POINTS) for name, each in METRICS.items()},
        "sparse_searcher": neighbors.NearestNeighbors().fit(scipy.sparse.csr_matrix(POINTS)),
        "zero_row_searcher": neighbors.NearestNeighbors(metric="cosine").fit(np.vstack([POINTS, [0, 0]])),
        "classifier": neighbors.KNeighborsClassifier(4, ties="nearest", class_weight="balanced").fit(POINTS, LABELS),
        "frame_classifier": neighbors.KNeighborsClassifier().fit(frame, LABELS),
        "two_output_classifier": neighbors.KNeighborsClassifier(weights="gaussian").fit(POINTS, two_labels),
        "grown_classifier": neighbors.KNeighborsClassifier(3)
        .fit(POINTS[:50], LABELS[:50])
        .partial_fit(POINTS[50:], LABELS[50:]),
        "regressor": neighbors.KNeighborsRegressor(weights="distance").fit(POINTS, TARGETS),
        "two_output_regressor": neighbors.KNeighborsRegressor().fit(POINTS, POINTS[::-1]),
        "radius_classifier": neighbors.RadiusNeighborsClassifier(0.1, outlier_label="a").fit(POINTS, LABELS),
        "radius_regressor": neighbors.RadiusNeighborsRegressor(0.4).fit(POINTS, TARGETS),
        "transformer": neighbors.KNeighborsTransformer().fit(POINTS),
        "radius_transformer": neighbors.RadiusNeighborsTransformer(radius=0.2).fit(POINTS),
        "classifier_cv": neighbors.KNeighborsClassifierCV(range(1, 6)).fit(POINTS, LABELS),
        "regressor_cv": neighbors.KNeighborsRegressorCV(range(1, 6), cv=3).fit(POINTS, TARGETS),
        "unfitted_classifier": neighbors.KNeighborsClassifier(2, weights="triangular"),
    }


def compute_results(name, instance):
    """Return a list of arrays. Objects that accept updates are updated, so each result depends on their state."""
    if name == "neighborhoods":
        return [instance.offsets, instance.ids, instance.distances, instance[1]]
    if name == "textbook_result":
        return [instance.ids, instance.distances, list(map(str, instance.steps))]
    if name == "textbook_tree":
        return [instance.insert((0.5, 0.5)), str(instance), *instance.nearest(QUERIES[1], 3)[:2]]
    if name.endswith("sklearn_tree"):
        return [*instance.query(QUERIES, 3), instance.data, instance.query_radius(QUERIES, 0.3, count_only=True)]
    if name.endswith("tree"):
        return [instance.insert([0.5, 0.5]), *instance.query(QUERIES, 3), instance.data, instance.leafsize]
    if name == "unfitted_classifier":
        instance.fit(POINTS, LABELS)
    queries = pd.DataFrame(QUERIES, columns=["u", "v"]) if name == "frame_classifier" else QUERIES
    if name.endswith("transformer"):
        return [instance.transform(queries).toarray()]
    if "searcher" in name:
        return [*instance.kneighbors(queries), *instance.partial_fit(QUERIES[:4] + 0.01).kneighbors()]
    results = [instance.predict(queries), *([instance.predict_proba(queries)] if "classifier" in name else [])]
    if name in ("classifier", "grown_classifier", "regressor"):
        instance.partial_fit(QUERIES[:4], TARGETS[:4] if name == "regressor" else ["new", "a", "new", "b"])
        results.append(instance.predict(queries))
    return [*results, *([instance.n_neighbors_, instance.best_score_] if name.endswith("cv") else [])]


def write_fixture(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, instance in make_objects().items():
            archive.writestr(f"{name}.pickle", pickle.dumps(instance))
            np.savez(results := io.BytesIO(), *compute_results(name, instance))
            archive.writestr(f"{name}.npz", results.getvalue())


if __name__ == "__main__":
    write_fixture(sys.argv[1])
