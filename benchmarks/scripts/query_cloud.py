"""A build and one batch at k=10. Usage: query_cloud.py MODULE POINTS.npy"""

import importlib
import sys

import numpy as np

points = np.load(sys.argv[2])
print(importlib.import_module(sys.argv[1]).KDTree(points).query(points, 10)[0].sum(dtype=float))
