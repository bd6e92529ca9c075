"""Nearest-centroid classification written with NumPy and SciPy."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import load_wine

X, y = load_wine(return_X_y=True)
print("column ranges:", np.ptp(X, axis=0).round(1))

np.random.seed(11)
folds = np.array_split(np.random.permutation(len(y)), 6)
hits = 0
for i, held in enumerate(folds):
    rest = np.concatenate(folds[:i] + folds[i + 1 :])
    spread = X[rest].std(axis=0)
    centres = np.stack([X[rest][y[rest] == c].mean(axis=0) for c in range(3)])
    hits += np.sum(cdist(X[held] / spread, centres / spread).argmin(axis=1) == y[held])
print(f"accuracy {hits / len(y):.3f}")
