"""Estimate churn risk and list the customers to call."""

import polars as pl
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score
from sklearn.model_selection import train_test_split

customers = pl.read_csv("customers.csv")
X = customers.select("age", "tenure", "calls", (pl.col("fee") * 12).alias("yearly")).to_numpy()
y = customers["churn"].to_numpy()
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=14)

model = HistGradientBoostingClassifier(max_iter=40, max_depth=3, random_state=0).fit(X_train, y_train)
print("average precision:", average_precision_score(y_test, model.predict_proba(X_test)[:, 1]))

production = clone(model).fit(X, y)
ranked = customers.with_columns(pl.Series("risk", production.predict_proba(X)[:, 1]))
print(ranked.filter(pl.col("churn") == 0).sort("risk", descending=True)["id"].head(5).to_list())
