"""A classifier, a regressor with p=1 and a cosine search. Usage: fit_estimators.py MODULE TABLE.npy"""

import importlib
import sys

import numpy as np

neighbors, table = importlib.import_module(sys.argv[1]), np.load(sys.argv[2])
X, y, queries = table[::2, :-1], table[::2, -1], table[1::2, :-1]
print(
    neighbors.KNeighborsClassifier(n_jobs=-1).fit(X, y > np.median(y)).predict(queries).mean(),
    neighbors.KNeighborsRegressor(p=1, n_jobs=-1).fit(X, y).predict(queries).mean(),
    neighbors.NearestNeighbors(metric="cosine", n_jobs=-1).fit(X).kneighbors(queries)[0].mean(),
)
