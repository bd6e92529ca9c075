"""An audit's all-clear is earned, wherever the script gets its data, and each leaking line is named."""

import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

from tensorkit import audit_script

slow = pytest.mark.slow
IMPORTS = """\
import os, pickle, joblib, numpy as np, pandas as pd
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, train_test_split
from sklearn.preprocessing import StandardScaler
columns = ["a", "b", "c"]
"""
READ = 'df = pd.read_csv("rows.csv")\n'
FIT = "Ridge().fit(x[:150], df.y[:150]).score(x[150:], df.y[150:])\n"
SCALE = "x = df[columns].to_numpy()\nx = StandardScaler().fit_transform(x)  # leak\n"


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 4)), columns=list("abcy"))
    frame.assign(rare=rng.random(200) < 0.2, gaps=frame.a.where(frame.index % 20 > 0) ** 2).to_csv(
        "rows.csv", index=False
    )
    return pd.read_csv("rows.csv")


def written(*parts):
    Path("script.py").write_text(IMPORTS + "".join(map(textwrap.dedent, parts)))
    return "script.py"


def named(report):
    return [line.text for line in (report.first_line, *report.later_lines)]


TWINS = {
    "cached data": ('df = joblib.Memory("cache").cache(pd.read_csv)("rows.csv")\n', SCALE, FIT),
    "cached scaling": (
        """
        @joblib.Memory("cache").cache
        def load():
            df = pd.read_csv("rows.csv")
            x = df[columns].to_numpy()
            x = StandardScaler().fit_transform(x)  # leak
            return df, x
        df, x = load()
        """,
        FIT,
    ),
    "chunks": ('df = pd.concat(pd.read_csv("rows.csv", chunksize=10))\n', SCALE, FIT),
    "two passes over chunks": (
        """
        mean = 0
        mean = sum(chunk[columns].sum() for chunk in pd.read_csv("rows.csv", chunksize=64)) / 200  # hidden
        with pd.read_csv("rows.csv", chunksize=64) as chunks:
            df = pd.concat([chunk[chunk.a < 2] for chunk in chunks], ignore_index=True)
        x = df[columns] - mean  # both
        """,
        FIT,
    ),
    "halves": (
        """
        train, test = pd.read_csv("rows.csv", nrows=100), pd.read_csv("rows.csv", skiprows=range(1, 101))
        scaler = StandardScaler().fit(train[columns])
        scaler.fit(pd.concat([train, test])[columns])  # hidden
        x = scaler.transform(train[columns])  # both
        Ridge().fit(x, train.y).score(scaler.transform(test[columns]), test.y)
        """,
    ),
    "a lazy scan": (
        """
        import polars as pl
        query = pl.scan_csv("rows.csv").filter(pl.col("b") < 2).select(*columns, "y")
        query = query.with_columns(pl.col("a") - pl.col("a").mean())  # hidden
        df = query.collect()  # both
        x, x_test, y, y_test = train_test_split(df.select(columns).to_numpy(), df["y"].to_numpy())
        Ridge().fit(x, y).score(x_test, y_test)
        """,
    ),
    "parallel fits": (
        READ,
        SCALE,
        """
        y, model, folds = df.y.to_numpy(), Ridge(), list(KFold(3).split(x))
        def fitted(model, train):
            return model.fit(x[train], y[train])
        models = joblib.Parallel(n_jobs=2)(joblib.delayed(fitted)(model, train) for train, _ in folds)
        for model, (_, test) in zip(models, folds):
            model.score(x[test], y[test])
        """,
    ),
    "a scaler that this run saves": (
        READ,
        """
        scaler = StandardScaler().fit(df[columns][:150])
        scaler.fit(df[columns])  # hidden
        joblib.dump(scaler, "scaler.pkl")
        x = joblib.load("scaler.pkl").transform(df[columns])  # both
        """,
        FIT,
    ),
}


@slow
@pytest.mark.parametrize("name", TWINS)
def test_a_leak_is_found_and_its_twin_is_cleared(name):
    script = Path(written(*TWINS[name]))
    if name.startswith("cached"):
        subprocess.run([sys.executable, script], check=True, capture_output=True)
    r = audit_script(script)
    assert r.verdict == "violated" and len(named(r)) == 1 and named(r)[0].endswith(("# leak", "# both")), r
    lines = script.read_text().splitlines(keepends=True)
    script.write_text("".join(line for line in lines if not line.endswith(("# leak\n", "# hidden\n"))))
    assert (r := audit_script(script)).verdict == "not_observed", r


STALE = {
    "scaler.pkl": ('x = pickle.load(open("scaler.pkl", "rb")).transform(df[columns])\n' + FIT, "loads an estimator"),
    "scaler.gz": ('x = joblib.load("scaler.gz").transform(df[columns])\n' + FIT, "loads an estimator"),
    "means.pkl": ('x = df[columns] - joblib.load("means.pkl")["mean"]\n' + FIT, "loads an estimator"),
    "means.json": ('import json\nx = x - json.load(open("means.json"))\n' + FIT, "computed numbers"),
    "means.npy": ('x = x - np.load("means.npy")\n' + FIT, "an array"),
    "means.npz": ('x = x - np.load("means.npz")["mean"]\n' + FIT, "an array"),
    "test.bin": (
        'Ridge().fit(x[:150], df.y[:150]).score(np.fromfile("test.bin").reshape(-1, 3), df.y[150:])',
        "never arrived",
    ),
    "train.bin": (
        'Ridge().fit(np.fromfile("train.bin").reshape(-1, 3), df.y[:150]).score(x[150:], df.y[150:])',
        "changing the training rows does not change",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STALE)
def test_what_an_earlier_run_left_is_named(name, rows):
    x = rows[["a", "b", "c"]]
    Path("scaler.pkl").write_bytes(pickle.dumps(StandardScaler().fit(x)))
    joblib.dump(StandardScaler().fit(x), "scaler.gz")
    joblib.dump({"mean": x.mean()}, "means.pkl")
    Path("means.json").write_text(x.mean().to_json(orient="values", double_precision=15))
    np.save("means.npy", x.mean()), np.savez("means.npz", mean=x.mean())
    x[:150].to_numpy().tofile("train.bin")
    x[150:].to_numpy().tofile("test.bin")
    body, cause = STALE[name]
    r = audit_script(written(READ, "x = df[columns].to_numpy()\n", body))
    assert r.verdict == "inconclusive" and name in r.reason and cause in r.reason and "audit again" in r.reason, r


@slow
def test_settings_and_targets_in_files_of_their_own_raise_no_doubt(rows):
    Path("settings.json").write_text('{"alpha": 0.001, "written": 1700000000.123456}')
    np.save("x.npy", np.tile(rows[["a", "b", "c"]], 70)), np.save("y.npy", rows["y"])
    body = """
        import json
        x, y, alpha = np.load("x.npy"), np.load("y.npy"), json.load(open("settings.json"))["alpha"]
        Ridge(alpha).fit(x[:150], y[:150]).score(x[150:], y[150:])
    """
    assert audit_script(written(READ, body)).verdict == "not_observed"


SEVERAL = {
    "a mild leak, then SMOTE": """
        from imblearn.over_sampling import SMOTE
        df["gaps"] = df["gaps"].fillna(df["gaps"].mean())  # leak
        x, y = df[[*columns, "gaps"]], df["rare"]
        x, y = SMOTE(random_state=0).fit_resample(x, y)  # leak
        x, x_test, y, y_test = train_test_split(x, y, random_state=0)
        Ridge().fit(x, y).score(x_test, y_test)
    """,
    "three on the same columns, in a function": """
        from sklearn.decomposition import PCA
        def prepare(df):
            for name in columns:
                df[name] = df[name] - df[name].mean()  # leak
            x = np.tanh(df[columns].to_numpy())
            x = StandardScaler().fit_transform(x)  # leak
            x = 2 * x
            x = PCA(2).fit_transform(x)  # leak
            return x
        x = prepare(df)
        Ridge().fit(x[:150], df.y[:150]).score(x[150:], df.y[150:])
    """,
}


@slow
@pytest.mark.parametrize("name", SEVERAL)
def test_every_leaking_line_is_named_in_order(name):
    leaks = [line.strip() for line in SEVERAL[name].splitlines() if line.endswith("# leak")]
    r = audit_script(written(READ, SEVERAL[name]))
    assert named(r) == leaks and all(line in str(r) for line in leaks), r
    assert len(r.to_dict()["later_lines"]) == len(leaks) - 1
