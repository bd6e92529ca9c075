"""How well can twelve pixels tell a 3 from an 8?"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import KFold, cross_val_score

images, labels = load_digits(return_X_y=True)
keep = np.isin(labels, [3, 8])
images, labels = images[keep], labels[keep]

selector = SelectKBest(chi2, k=12)
small = selector.fit_transform(images, labels)
print("pixels:", selector.get_support(indices=True))
scores = cross_val_score(RidgeClassifier(), small, labels, cv=KFold(5, shuffle=True, random_state=0))
print(f"accuracy {scores.mean():.3f}")
