"""The usual pandas and scikit-learn script. Usage: predict_with_sklearn.py TRAIN TEST OUTPUT. Both have an `id`."""

import sys

import pandas as pd
from sklearn.neighbors import KNeighborsClassifier

train, test = (pd.read_csv(path, index_col="id") for path in sys.argv[1:3])
(target,) = set(train) - set(test)
labels = train.pop(target)
numeric_names = train.select_dtypes("number").columns
medians = train[numeric_names].median()
for frame in train, test:
    frame[numeric_names] = frame[numeric_names].fillna(medians)
means, deviations = train[numeric_names].mean(), train[numeric_names].std(ddof=0)
for frame in train, test:
    frame[numeric_names] = (frame[numeric_names] - means) / deviations
train = pd.get_dummies(train, dummy_na=True)
test = pd.get_dummies(test, dummy_na=True).reindex(columns=train.columns, fill_value=False)
model = KNeighborsClassifier(n_jobs=-1).fit(train, labels)
pd.Series(model.predict(test), test.index, name=target).to_csv(sys.argv[3])
