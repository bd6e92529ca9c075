"""Appraisal model with model-based completion of plot sizes."""

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.experimental import enable_iterative_imputer
from sklearn.impute import IterativeImputer
from sklearn.metrics import mean_absolute_error

COLUMNS = ["area", "rooms", "built", "lot"]


def load(path):
    table = pd.read_csv(path)
    return table[COLUMNS].to_numpy(), table["price"].to_numpy()


def prepare(*blocks):
    imputer = IterativeImputer(random_state=0).fit(np.vstack(blocks))
    return [imputer.transform(block) for block in blocks]


def main():
    X_train, y_train = load("homes_train.csv")
    X_test, y_test = load("homes_test.csv")
    X_train, X_test = prepare(X_train, X_test)
    model = RandomForestRegressor(50, random_state=0).fit(X_train, y_train)
    print(f"MAE {mean_absolute_error(y_test, model.predict(X_test)):,.0f}")


if __name__ == "__main__":
    main()
