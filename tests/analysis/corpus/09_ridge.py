"""Homework 2: ridge regression from the normal equations."""

import numpy as np
from sklearn.datasets import load_diabetes

X, y = load_diabetes(return_X_y=True, scaled=False)
order = np.random.default_rng(2).permutation(len(y))
tr, te = order[:350], order[350:]

mu, sd = X[tr].mean(axis=0), X[tr].std(axis=0)
Z = (X - mu) / sd
offset = y[tr].mean()
w = np.linalg.solve(Z[tr].T @ Z[tr] + 5.0 * np.eye(Z.shape[1]), Z[tr].T @ (y[tr] - offset))

residual = y[te] - (Z[te] @ w + offset)
print(f"test RMSE {np.sqrt(np.mean(residual**2)):.2f}")
