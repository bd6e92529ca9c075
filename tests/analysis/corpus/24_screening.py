"""Screening model with a recall target."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_score, recall_score
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

X, benign = load_breast_cancer(return_X_y=True)
y = 1 - benign
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, random_state=33)

model = make_pipeline(SelectKBest(k=15), StandardScaler(), PCA(5), LogisticRegression())
oof = cross_val_predict(model, X_train, y_train, cv=5, method="predict_proba")[:, 1]
threshold = np.quantile(oof[y_train == 1], 0.03)

flagged = model.fit(X_train, y_train).predict_proba(X_test)[:, 1] >= threshold
print(f"recall {recall_score(y_test, flagged):.3f}, precision {precision_score(y_test, flagged):.3f}")
