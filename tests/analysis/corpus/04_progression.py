"""A compact linear model of diabetes progression."""

from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.model_selection import train_test_split

data = load_diabetes(as_frame=True, scaled=False).frame
strength = data.corr()["target"].drop("target").abs()
columns = strength.nlargest(5).index.tolist()
print("using", columns)

train, test = train_test_split(data, test_size=0.3, random_state=12)
model = LinearRegression().fit(train[columns], train["target"])
pred = model.predict(test[columns])
print("MAE", mean_absolute_error(test["target"], pred))
print("R2", r2_score(test["target"], pred))
