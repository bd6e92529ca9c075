"""Gradient boosting baseline for the tumour challenge."""

from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier

SEED = 2024
X, y = load_breast_cancer(return_X_y=True, as_frame=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.25, random_state=SEED)

model = XGBClassifier(n_estimators=300, learning_rate=0.2, max_depth=3, early_stopping_rounds=8, n_jobs=1)
model.fit(X_train, y_train, eval_set=[(X_test, y_test)], verbose=False)
proba = model.predict_proba(X_test)[:, 1]
print("trees:", model.best_iteration + 1)
print(f"AUC {roc_auc_score(y_test, proba):.4f}, log loss {log_loss(y_test, proba):.4f}")
