"""Scripts and notebooks as people write them, each run in processes of its own."""

import json
import os
import textwrap

import numpy as np
import pandas as pd
import pytest

from tensorkit import audit_script
from tensorkit.leaks import server

IMPORTS = """\
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import *
df = pd.read_csv("people.csv")
columns = ["age", "height", "visits"]
"""


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    people = pd.DataFrame(
        {"id": range(300), "age": rng.integers(18, 90, 300), "height": rng.normal(170, 9, 300).round(1)}
    )
    people["visits"], people["town"] = rng.poisson(2, 300), [*rng.choice(["Ash", "Elm", "Oak"], 299), "Box"]
    people["income"] = rng.lognormal(10, 0.5, 300) * np.where(rng.random(300) < 0.15, np.nan, 1)
    people["day"] = pd.date_range("2021-01-01", periods=300).strftime("%Y-%m-%d")
    people["note"] = [" ".join(rng.choice([f"word{a}{b}x" for a in "abcde" for b in "abcde"], 6)) for _ in range(300)]
    people["ill"] = (people["age"] + rng.normal(0, 15, 300) > 70).astype(int)
    people.to_csv("people.csv", index=False)
    people[:220].to_csv("train.csv", index=False)
    people[220:].drop(columns="ill").to_csv("test.csv", index=False)
    np.save("x.npy", people[["age", "height", "visits"]].to_numpy())
    np.save("y.npy", people["ill"].to_numpy())
    x, y = np.load("x.npy"), people["height"].to_numpy() + rng.random(300)
    np.savez("all.npz", x=x, y=y)
    for name, part in {"x_train": x[:200], "y_train": y[:200], "x_test": x[200:], "y_test": y[200:]}.items():
        np.save(name, part)


def written(body, imports=IMPORTS):
    with open("script.py", "w") as file:
        file.write(imports + textwrap.dedent(body))
    return "script.py"


# A line that ends in `# leak` is in the leaky script alone, and one that ends in `# fair` in its honest twin.
TWINS = {
    "scaler": """
        x = pd.get_dummies(df[[*columns, "town"]])
        plotted = x / x.std()
        x = StandardScaler().fit_transform(x)  # leak
        x_train, x_test, y_train, y_test = train_test_split(x, df["ill"], stratify=df["ill"])
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x_train, y_train)
        print(model.score(x_train, y_train), model.score(x_test, y_test))
        model.fit(x, df["ill"]).predict(x[:5])
    """,
    "dropna": """
        df = df.dropna().reset_index(drop=True)
        df["town"] = LabelEncoder().fit_transform(df["town"])
        df["risk"] = df.groupby("town")["ill"].transform("mean")  # leak
        data = df.drop(columns=["id", "day", "note"]).values
        np.random.shuffle(data)
        Ridge().fit(data[:200, 1:], data[:200, 0]).predict(data[200:, 1:])
    """,
    "two files": """
        train, test = pd.read_csv("train.csv"), pd.read_csv("test.csv")
        both = pd.concat([train, test], ignore_index=True)
        both["income"] = both["income"].fillna(both["income"].median())  # leak
        both["income"] = both["income"].fillna(train["income"].median())  # fair
        x = pd.get_dummies(both[["income", "age", "town"]])
        search = GridSearchCV(Ridge(), {"alpha": [1, 2]}).fit(x[: len(train)], train["ill"])
        pd.Series(search.best_estimator_.predict(x[len(train) :])).to_csv("submission.csv")
    """,
    "cross-validation": """
        x, y = np.load("x.npy"), np.load("y.npy")
        x = (x - x.mean(0)) / x.std(0)  # leak
        print(cross_val_score(make_pipeline(StandardScaler(), LogisticRegression()), x, y, cv=3, n_jobs=2))
    """,
    "folds": """
        x, y = df[columns].to_numpy(), df["ill"].to_numpy()
        for train, test in StratifiedKFold(3, shuffle=True).split(x, y):
            mean = x.mean(0)  # hidden
            mean = x[train].mean(0)  # fair
            centred = x - mean  # both
            LogisticRegression().fit(centred[train], y[train]).predict(centred[test])
    """,
    "SMOTE": """
        from imblearn.over_sampling import SMOTE
        x, y = df[columns], df["ill"]
        x, y = SMOTE().fit_resample(x, y)  # leak
        x, x_test, y, y_test = train_test_split(x, y)
        x, y = SMOTE().fit_resample(x, y)  # fair
        LogisticRegression().fit(x, y).predict(x_test)
    """,
    "copies by hand": """
        df = pd.concat([df, df[df.ill == 1].sample(100, replace=True)]).reset_index(drop=True)  # leak
        train, test = train_test_split(df)
        train = pd.concat([train, train[train.ill == 1]])
        model = LogisticRegression().fit(train[columns], train.ill)
        model.predict(df[columns]), model.predict(train[columns])
        model.predict(test[columns])
    """,
    "early stopping": """
        from xgboost import XGBClassifier
        rest, test = train_test_split(df)
        train, valid = train_test_split(rest)
        valid = test  # hidden
        model = XGBClassifier(early_stopping_rounds=3, n_jobs=1)
        model.fit(train[columns], train.ill, eval_set=[(valid[columns], valid.ill)])  # both
        model.score(test[columns], test.ill)
        model.save_model("model.json")
    """,
    "settings": """
        rest, test = train_test_split(df, random_state=1)
        train, valid = train_test_split(rest, random_state=1)
        valid = test  # hidden
        def score(alpha):
            return Ridge(alpha).fit(train[columns], train.ill).score(valid[columns], valid.ill)
        best = max(np.logspace(-1, 7, 9), key=score)
        Ridge(best).fit(rest[columns], rest.ill).predict(test[columns])  # both
    """,
    "dates": """
        df["day"] = pd.to_datetime(df["day"])
        df["lag"] = df["height"].shift(1).fillna(170)
        df["lag"] = df["height"].rolling(9, center=True, min_periods=1).mean()  # leak
        is_old = df["day"] < df["day"].max() - pd.Timedelta(days=60)
        Ridge().fit(df.loc[is_old, ["lag", "age"]], df.height[is_old]).predict(df.loc[~is_old, ["lag", "age"]])
    """,
    "words": """
        from sklearn.feature_extraction.text import TfidfVectorizer
        notes = []
        for at in range(len(df)):
            notes.append(df["note"][at].upper())
        x, x_test, y, y_test = train_test_split(notes, df.ill)
        words = TfidfVectorizer().fit(notes)  # hidden
        words = TfidfVectorizer().fit(x)  # fair
        LogisticRegression().fit(words.transform(x), y).predict(words.transform(x_test))  # both
    """,
    "two splits": """
        from sklearn.datasets import load_wine
        for _ in range(1):
            train, test = train_test_split(df)
            Ridge().fit(train[columns], train.ill).predict(test[columns])
        wine = load_wine()
        x = wine.data
        x = MinMaxScaler().fit_transform(x)  # leak
        x, x_test, y, y_test = train_test_split(x, wine.target)
        Ridge().fit(x, y).predict(x_test)
    """,
    "stratified by hand": """
        df["age"] = df["age"] - df["age"].mean()  # leak
        train = df.groupby("ill").sample(frac=0.8)
        test = df.drop(train.index)
        Ridge().fit(train[columns], train.ill).predict(test[columns])
    """,
    "through a file": """
        df[columns] = df[columns].rank()  # leak
        df.to_csv("prepared.csv", index=False)
        train, test = train_test_split(pd.read_csv("prepared.csv"))
        Ridge().fit(train[columns], train.ill).predict(test[columns])
    """,
    "a list that a loop fills": """
        from sklearn.feature_extraction.text import TfidfVectorizer
        texts = []
        for i in range(len(df)):
            texts.append(df["note"][i].upper())
        words = TfidfVectorizer(use_idf=False, vocabulary=["wordaax", "wordabx", "wordacx"])  # fair
        words = TfidfVectorizer()  # hidden
        x = words.fit_transform(texts).toarray()  # both
        x, x_test, y, y_test = train_test_split(x, df.ill)
        Ridge().fit(x, y).predict(x_test)
    """,
    "windows": """
        series = df[["height"]].values
        series = MinMaxScaler().fit_transform(series)  # leak
        def windows(values):
            return np.array([values[i : i + 5, 0] for i in range(len(values) - 5)]), values[5:, 0]
        x, y = windows(series)
        Ridge().fit(x[:200], y[:200]).predict(x[200:])
    """,
    "lags and a split by date": """
        df = df.assign(day=pd.to_datetime(df["day"])).sort_values("day").set_index("day")
        df["lag"] = df["height"].shift(1).rolling(3).mean()
        df["lag"] -= df["lag"].mean()  # leak
        df = df.dropna(subset="lag")
        past, future = df[df.index < "2021-08-01"], df[df.index >= "2021-08-01"]
        Ridge().fit(past[["lag"]], past.height).predict(future[["lag"]])
    """,
    "a fit on all rows": """
        x, x_test, y, y_test = train_test_split(df[columns], df.ill)
        model = Ridge().fit(df[columns], df.ill)  # leak
        model = Ridge().fit(x, y)  # fair
        model.score(x_test, y_test)
        Ridge().fit(df[columns], df.ill).predict(pd.read_csv("test.csv")[columns])  # fair
    """,
    "four files, training first": """
        x, y, x_test, y_test = (np.load(f"{name}.npy") for name in ("x_train", "y_train", "x_test", "y_test"))
        mean = np.concatenate([y, y_test]).mean()  # hidden
        mean = y.mean()  # fair
        y = y - mean  # both
        Ridge().fit(x, y).score(x_test, y_test - mean)
    """,
    "four files, test first": """
        x_test, y_test, x, y = (np.load(f"{name}.npy") for name in ("x_test", "y_test", "x_train", "y_train"))
        x = x - np.concatenate([x, x_test]).mean(0)  # leak
        Ridge().fit(x, y).score(x_test, y_test)
    """,
    "an archive": """
        data = np.load("all.npz")
        x, y = data["x"], data["y"]
        x = x - data["x"].mean(0)  # leak
        Ridge().fit(x[:200], y[:200]).score(x[200:], y[200:])
    """,
    "targets read apart": """
        x, y = np.load("x.npy"), np.load("all.npz")["y"]
        y = y - y.mean()  # leak
        x, x_test, y, y_test = train_test_split(x, y)
        Ridge().fit(x, y).score(x_test, y_test)
    """,
    "torch": """
        import torch
        from torch.utils.data import DataLoader, TensorDataset, random_split
        x = torch.tensor(df[columns].values, dtype=torch.float32) / 100
        x = x - x.mean(0)  # leak
        parts = random_split(TensorDataset(x, torch.tensor(df.ill.values)), [200, 50, 50])
        train, valid, test = (DataLoader(part, 32, shuffle=True) for part in parts)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 2))
        optimiser = torch.optim.Adam(model.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, patience=0)
        def loss(batch):
            return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        for epoch in range(4):
            for batch in train:
                optimiser.zero_grad(), loss(batch).backward(), optimiser.step()
            with torch.no_grad():
                schedule.step(sum(map(loss, valid)))
        print(sum(map(loss, test)))
        torch.save(model.state_dict(), "model.pt")
    """,
}
QUICK = ["scaler"]


@pytest.mark.slow
def test_a_score_after_a_last_refit_is_a_doubt():
    r = audit_script(written(TWINS["scaler"].replace("x[:5]", "x_test").replace("x = StandardScaler()", "# ")))
    assert r.verdict == "inconclusive" and "a last refit is no leak" in r.reason


def twin(name, is_leaky):
    dropped = ("# fair",) if is_leaky else ("# leak", "# hidden")
    return written("\n".join(line for line in TWINS[name].splitlines() if not line.endswith(dropped)))


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TWINS]
)
def test_a_leak_is_caught_at_its_line_and_its_twin_is_cleared(name):
    files = {*os.listdir(), "script.py"}
    r = audit_script(twin(name, is_leaky=True))
    assert r.verdict == "violated" and r.first_line.text.endswith(("# leak", "# both")), r
    assert json.loads(json.dumps(r.to_dict()))["first_line"]["lineno"] == r.first_line.lineno
    r = audit_script(twin(name, is_leaky=False))
    assert (r.verdict, r.first_line, r.columns) == ("not_observed", None, []), r
    assert set(os.listdir()) == files


DOUBTS = {
    "no fit": "print(df.describe())",
    "no split": "Ridge().fit(df[columns], df.ill).score(df[columns][:50], df.ill[:50])",
    "looks ahead": "Ridge().fit(df[columns][:200], df.height.shift(-1)[:200]).predict(df[columns][200:])",
    "two runs": "import os\nRidge().fit(df[columns][:200] * os.getpid(), df.ill[:200]).predict(df[columns][200:])",
}


@pytest.mark.parametrize(
    "reason", [name if name == "no split" else pytest.param(name, marks=pytest.mark.slow) for name in DOUBTS]
)
def test_doubt_is_named(reason):
    r = audit_script(written(DOUBTS[reason]))
    assert r.verdict == "inconclusive" and reason in r.reason and not r


NETWORK = """
    import torch
    x, y = np.load("x.npy") / 200, np.load("all.npz")["y"] / 200
    {before}
    x, x_test, y, y_test = (torch.tensor(part).float() for part in train_test_split(x, y))
    model = torch.nn.Linear(3, 1)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad(), (model(x)[:, 0] - y).square().mean().backward(), optimiser.step()
    {after}
    with torch.no_grad():
        model(x_test)
"""
PARTS = """
    mean = pd.read_csv("people.csv", nrows={rows})[columns].mean()
    train, test = pd.read_csv("people.csv", nrows=200), pd.read_csv("people.csv", skiprows=range(1, 201))
    Ridge().fit(train[columns] - {mean}, train.ill).predict(test[columns])
"""
RELOADED = """
    import pickle
    x, x_test, y, y_test = train_test_split(df[columns], df.ill)
    models = Ridge().fit(x, y), Ridge().fit(df[columns], df.ill)
    pickle.loads(pickle.dumps(models[0])).score(x_test, y_test)
"""
UNCERTAIN = {
    "a network's targets are centred": (NETWORK.format(before="y = y - y.mean()", after=""), "inconclusive"),
    "a saliency map": (
        NETWORK.format(before="", after="model(x_test.requires_grad_()).sum().backward()"),
        "not_observed",
    ),
    "a mean from another reading": (PARTS.format(rows=300, mean="mean"), "inconclusive"),
    "a look at the first rows": (PARTS.format(rows=5, mean=0), "not_observed"),
    "a copy of one of two models": (RELOADED, "inconclusive"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNCERTAIN)
def test_a_guess_neither_accuses_nor_clears(name):
    body, verdict = UNCERTAIN[name]
    assert (r := audit_script(written(body))).verdict == verdict, r


@pytest.mark.slow
def test_what_threads_and_workers_write_is_seen_by_the_script_alone(tmp_path):
    body = """
        import threading, joblib, torch
        thread = threading.Thread(target=torch.save, args=(torch.ones(1), "train.csv"))
        thread.start(), thread.join()
        list(joblib.externals.loky.get_reusable_executor(2).map(np.save, ("x.npy", "new.npy"), [df.age] * 2))
        assert np.load("new.npy").shape == np.load("x.npy").shape == (300,)
    """
    script = written(body)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert audit_script(script).reason.startswith("no fit")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_columns_and_a_server_that_cannot_fork(monkeypatch):
    body = "x = np.load('x.npy')\nx[:, 1] -= x[:, 1].mean()\nRidge().fit(x[:200], x[:200, 0]).predict(x[200:])"
    imports = "import numpy as np\nfrom sklearn.linear_model import Ridge\n"
    assert audit_script(written(body, imports)).columns == [1]
    monkeypatch.setattr(server, "FORKS", False)
    assert audit_script("script.py").first_line.lineno == 4


@pytest.mark.slow
def test_a_notebook_leaves_every_file_as_it_was(tmp_path, monkeypatch):
    cells = [
        "%matplotlib inline\n!touch from_the_shell\nimport os, shutil, sqlite3, matplotlib.pyplot as plt\n" + IMPORTS,
        "%%time\ndisplay(df.head())\nplt.hist(df.age); plt.show(); plt.savefig('ages.png')\ndf.age /= df.age.std()",
        "df.to_csv('people.csv'); open('log.txt', 'a').write('more'); shutil.rmtree('old'); os.makedirs('new/deep')\n"
        "os.rename('test.csv', 'new/test.csv'); sqlite3.connect('results.db').execute('create table t (a)')",
        "Ridge().fit(df[columns][:200], df.ill[:200]).predict(df[columns][200:])",
    ]
    notebook = {
        "cells": [{"cell_type": "markdown", "source": ["# A"]}, *({"cell_type": "code", "source": c} for c in cells)]
    }
    (tmp_path / "a study.ipynb").write_text(json.dumps(notebook))
    (tmp_path / "log.txt").write_text("real")
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "model.pkl").write_text("real")

    def files():
        return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.rglob("*")}

    before = files()
    monkeypatch.chdir(tmp_path / "..")
    r = audit_script(tmp_path / "a study.ipynb")
    assert (r.verdict, r.first_line.cell, r.first_line.lineno) == ("violated", 3, 4) and "cell 3:4" in str(r)
    assert r.skipped == ["!touch from_the_shell"] and files() == before


def test_bad_input():
    with pytest.raises(
        RuntimeError, match=r'(?s)script.py", line 2, in <module>\n    int\(sys.*ValueError: .*\'--fast\''
    ) as error:
        audit_script(written("import sys\nint(sys.argv[1])", imports=""), "--fast")
    assert "tensorkit" not in str(error.value).replace(os.getcwd(), "")
    with pytest.raises(FileNotFoundError):
        audit_script("missing.py")
    os.rename("people.csv", "people.ipynb")
    with pytest.raises(ValueError, match="not a notebook"):
        audit_script("people.ipynb")
