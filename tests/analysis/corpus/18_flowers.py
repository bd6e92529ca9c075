"""Decision tree for iris species."""

from sklearn.datasets import load_iris
from sklearn.metrics import classification_report
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier, export_text

iris = load_iris()
X, y = iris.data, iris.target
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, random_state=17)
print(len(X_train), "training rows,", len(X_test), "test rows")

tree = DecisionTreeClassifier(max_depth=4, random_state=0)
tree.fit(X, y)
print(export_text(tree, feature_names=iris.feature_names))
print(classification_report(y_test, tree.predict(X_test), target_names=iris.target_names))
