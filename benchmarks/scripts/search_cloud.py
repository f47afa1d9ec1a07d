"""Five kinds of search. Usage: search_cloud.py MODULE POINTS.npy"""

import importlib
import sys

import numpy as np

KDTree = importlib.import_module(sys.argv[1]).KDTree
points = np.load(sys.argv[2])
tree, sample = KDTree(points), points[::10]
distances = tree.query(points, 10, workers=-1)[0]
radius = 1.0001 * np.median(distances[:, -1])
print(
    distances.sum(),
    tree.query(sample + radius, p=1, workers=-1)[0].sum(),
    sum(map(len, tree.query_ball_point(sample, radius, workers=-1))),
    len(tree.query_pairs(radius, output_type="ndarray")),
    tree.count_neighbors(KDTree(sample), radius),
)
