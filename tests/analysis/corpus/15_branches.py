"""Branch-level features with polars."""

import polars as pl
from lightgbm import LGBMClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

frame = pl.read_csv("customers.csv").with_columns(
    pl.col("churn").mean().over("branch").alias("branch_rate"),
    (pl.col("plan") == "flex").cast(pl.Int8).alias("flex"),
)
X = frame.select("tenure", "fee", "calls", "flex", "branch_rate").to_numpy()
y = frame["churn"].to_numpy()
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, random_state=21)

model = LGBMClassifier(n_estimators=50, num_leaves=6, verbose=-1, n_jobs=1).fit(X_train, y_train)
print("AUC:", round(roc_auc_score(y_test, model.predict_proba(X_test)[:, 1]), 4))
