"""Search and classify on two worker processes. For a real cluster, pass its scheduler's address to Client."""

import dask
import dask.array as da
from distributed import Client, LocalCluster

from kdnn import distributed


def main() -> None:
    rng = da.random.default_rng(0)
    points, queries = rng.random((400_000, 3), chunks=(100_000, 3)), rng.random((40_000, 3), chunks=(10_000, 3))
    tree = distributed.KDTree(points)
    distances, ids = tree.query(queries, k=10)
    mean, first = dask.compute(distances[:, 0].mean(), ids[0, 0])
    print(f"{tree}: the nearest point is {mean:.4f} away on average, and the first query's is row {first}")
    model = distributed.KNeighborsClassifier(n_neighbors=5).fit(points, points.sum(axis=1) > 1.5)
    print(f"accuracy {model.score(queries, queries.sum(axis=1) > 1.5):.3f}")


if __name__ == "__main__":
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster):
        main()
