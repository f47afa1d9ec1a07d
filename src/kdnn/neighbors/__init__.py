"""Every name of `sklearn.neighbors`, with the searches on kdnn's engine, and estimators that tune themselves."""

from kdnn._utils.memory import pause_garbage_collection

# Importing scikit-learn creates many objects and no garbage.
with pause_garbage_collection():
    from sklearn.neighbors import (
        VALID_METRICS,
        VALID_METRICS_SPARSE,
        NearestCentroid,
        NeighborhoodComponentsAnalysis,
        sort_graph_by_row_values,
    )

    from kdnn.neighbors._classification import KNeighborsClassifier, RadiusNeighborsClassifier
    from kdnn.neighbors._cross_validation import KNeighborsClassifierCV, KNeighborsRegressorCV
    from kdnn.neighbors._density import KernelDensity, LocalOutlierFactor
    from kdnn.neighbors._regression import KNeighborsRegressor, RadiusNeighborsRegressor
    from kdnn.neighbors._scaler import SupervisedScaler
    from kdnn.neighbors._trees import BallTree, KDTree
    from kdnn.neighbors._unsupervised import (
        KNeighborsTransformer,
        NearestNeighbors,
        RadiusNeighborsTransformer,
        kneighbors_graph,
        radius_neighbors_graph,
    )

__all__ = [
    "VALID_METRICS",
    "VALID_METRICS_SPARSE",
    "BallTree",
    "KDTree",
    "KNeighborsClassifier",
    "KNeighborsClassifierCV",
    "KNeighborsRegressor",
    "KNeighborsRegressorCV",
    "KNeighborsTransformer",
    "KernelDensity",
    "LocalOutlierFactor",
    "NearestCentroid",
    "NearestNeighbors",
    "NeighborhoodComponentsAnalysis",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "SupervisedScaler",
    "kneighbors_graph",
    "radius_neighbors_graph",
    "sort_graph_by_row_values",
]

# Pickles name this package, which is public.
for _name in __all__:
    if getattr(globals()[_name], "__module__", "").startswith("kdnn."):
        globals()[_name].__module__ = __name__
