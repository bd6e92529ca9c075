"""Competition entry: extra trees on engineered listing features."""

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import r2_score

full = pd.concat(
    [pd.read_csv("homes_train.csv").assign(part="train"), pd.read_csv("homes_test.csv").assign(part="test")],
    ignore_index=True,
)
full["age"] = 2024 - full["built"]
full["log_area"] = np.log(full["area"])
full["has_pump"] = (full["heating"] == "pump").astype(int)

is_train = full["part"] == "train"
full["lot"] = full["lot"].fillna(full.loc[is_train, "lot"].median())
full["district_price"] = full["district"].map(full[is_train].groupby("district")["price"].mean())

cols = ["age", "log_area", "has_pump", "lot", "rooms", "district_price"]
model = ExtraTreesRegressor(60, min_samples_leaf=2, random_state=1)
model.fit(full.loc[is_train, cols], full.loc[is_train, "price"])
print("R2", r2_score(full.loc[~is_train, "price"], model.predict(full.loc[~is_train, cols])))
