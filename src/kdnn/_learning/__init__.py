"""k-NN learning without scikit-learn, for the estimators, the command line and Dask."""
