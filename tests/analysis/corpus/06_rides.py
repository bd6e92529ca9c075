"""One-day-ahead forecast of bicycle hires."""

import pandas as pd
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.metrics import mean_absolute_error

df = pd.read_csv("rides.csv", parse_dates=["date"]).set_index("date")
for lag in (1, 2, 7):
    df[f"lag{lag}"] = df["rides"].shift(lag)
df["week_mean"] = df["rides"].shift(1).rolling(7).mean()
df["weekday"] = df.index.day_of_week
df = df.dropna()

train, test = df.loc[:"2023-04-30"], df.loc["2023-05-01":]
features = [c for c in df.columns if c != "rides"]
model = GradientBoostingRegressor(n_estimators=80, random_state=0).fit(train[features], train["rides"])
print("same day last week:", mean_absolute_error(test["rides"], test["lag7"]))
print("model:", mean_absolute_error(test["rides"], model.predict(test[features])))
