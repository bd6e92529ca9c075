"""Predict cancellations from what customers wrote."""

import re

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import MultinomialNB


def clean(text):
    return re.sub(r"[^a-z ]", " ", text.lower()).strip()


df = pd.read_csv("customers.csv")
corpus = [clean(text) for text in df["comment"]]
X = TfidfVectorizer(ngram_range=(1, 2), max_features=120).fit_transform(corpus)
X_train, X_test, y_train, y_test = train_test_split(X, df["churn"], test_size=0.25, random_state=5)
pred = MultinomialNB(alpha=0.3).fit(X_train, y_train).predict(X_test)
print("accuracy", accuracy_score(y_test, pred), "f1", f1_score(y_test, pred))
