"""Bag of character n-grams for customer feedback."""

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC


def main():
    table = pd.read_csv("customers.csv", usecols=["comment", "churn"])
    model = make_pipeline(TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4)), LinearSVC(C=0.5, random_state=0))
    folds = StratifiedKFold(5, shuffle=True, random_state=9)
    scores = cross_val_score(model, table["comment"], table["churn"], cv=folds, scoring="roc_auc")
    print(f"AUC {scores.mean():.3f} +/- {scores.std():.3f}")


if __name__ == "__main__":
    main()
