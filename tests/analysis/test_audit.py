"""Planted leaks are caught, and their mended twins cleared, on the breast cancer data that scikit-learn ships."""

import copy
import inspect
import random

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupShuffleSplit, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from torch import nn

from tensorkit import audit

FRAME = load_breast_cancer(as_frame=True).frame.sample(300, random_state=0)
NUMBERS = list(FRAME.columns[:12])
FRAME = FRAME[[*NUMBERS, "target"]]
RNG = np.random.default_rng(0)
FRAME.insert(0, "clinic", pd.Categorical(RNG.choice(list("abcde"), 300), list("zabcde")))
FRAME.insert(0, "note", [" ".join(RNG.choice(["firm", "soft", "left", "right", "old", "new"], 3)) for _ in range(300)])
FRAME.insert(0, "day", pd.date_range("2020-01-01", periods=300))
FRAME.insert(0, "marker", FRAME["mean area"].mask(RNG.random(300) < 0.2))
HELD = np.arange(300) >= 220


def learn(x, frame):
    return Ridge().fit(np.asarray(x, float)[~HELD], frame["target"][~HELD])


# Each takes the frame, and the part of it that the step may look at.
def scaler(frame, seen):
    return learn(StandardScaler().fit(seen[NUMBERS]).transform(frame[NUMBERS]), frame)


def median_imputer(frame, seen):
    return learn(frame[["marker"]].fillna(seen["marker"].median()), frame)


def neighbour_imputer(frame, seen):
    columns = ["marker", "mean radius"]
    return learn(KNNImputer().fit(seen[columns]).transform(frame[columns]), frame)


def target_code(frame, seen):
    code = seen.groupby("clinic", observed=True)["target"].mean()
    return learn(frame[["clinic"]].astype(str).map(code.get), frame)


def count_code(frame, seen):
    return learn(frame[["clinic"]].astype(str).map(seen["clinic"].value_counts().get), frame)


def maximum(frame, seen):
    return learn(frame[["mean area"]] / seen["mean area"].max(), frame)


def pca(frame, seen):
    return learn(PCA(3).fit(seen[NUMBERS]).transform(frame[NUMBERS]), frame)


def selection(frame, seen):
    return learn(SelectKBest(k=4).fit(seen[NUMBERS], seen["target"]).transform(frame[NUMBERS]), frame)


def clipping(frame, seen):
    return learn(frame[["mean area"]].clip(upper=seen["mean area"].quantile(0.9)), frame)


def clusters(frame, seen):
    return learn(KMeans(3, n_init=1).fit(seen[NUMBERS]).transform(frame[NUMBERS]), frame)


def word_weights(frame, seen):
    return learn(TfidfVectorizer().fit(seen["note"]).transform(frame["note"]).toarray(), frame)


def centred_window(frame, seen):
    smooth = seen["mean radius"].rolling(5, center=True, min_periods=1).mean()
    return learn(smooth.reindex(frame.index).to_frame(), frame)


def days_to_the_end(frame, seen):
    return learn((seen["day"].max() - frame["day"]).dt.days.to_frame(), frame)


def class_weights(frame, seen):
    weights = 1 / seen["target"].value_counts(normalize=True)
    return Ridge().fit(frame[NUMBERS][~HELD], frame["target"][~HELD], weights[frame["target"][~HELD]])


def oversampling(frame, seen):
    rows = pd.concat([frame[~HELD], seen[seen["target"] == 0].sample(40, replace=True)])
    return Ridge().fit(rows[NUMBERS], rows["target"])


def best_setting(frame, seen):
    models = [Ridge(alpha).fit(frame[NUMBERS][:150], frame["target"][:150]) for alpha in np.logspace(-3, 7, 6)]
    return max(models, key=lambda model: model.score(seen[NUMBERS][-60:], seen["target"][-60:]))


def best_epoch(frame, seen):
    def tensors(rows):
        return torch.tensor(rows[NUMBERS[:2]].to_numpy() / 10 - 1.5).float(), torch.tensor(rows[["target"]].to_numpy())

    def loss(x, y):
        return (model(x) - y).square().mean()

    model, kept = nn.Linear(2, 1), []
    optimiser = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(12):
        optimiser.zero_grad()
        loss(*tensors(frame[:150])).backward()
        optimiser.step()
        kept.append((loss(*tensors(seen[-60:])).item(), copy.deepcopy(model)))
    return min(kept, key=lambda pair: pair[0])[1]


STEPS = {  # with the columns that leak, where that does not depend on the values
    scaler: NUMBERS,
    median_imputer: ["marker"],
    neighbour_imputer: ["marker", "mean radius"],
    target_code: ["clinic", "target"],
    count_code: ["clinic"],
    maximum: ["mean area"],
    pca: NUMBERS,
    selection: None,
    clipping: ["mean area"],
    clusters: NUMBERS,
    word_weights: ["note"],
    centred_window: ["mean radius"],
    days_to_the_end: ["day"],
    class_weights: ["target"],
    oversampling: None,
    best_setting: None,
    best_epoch: None,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "step",
    [
        pytest.param(step, marks=[pytest.mark.slow] * (step in (best_epoch, best_setting, clusters, pca)))
        for step in STEPS
    ],
    ids=lambda step: step.__name__,
)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_a_leak_is_caught_and_its_twin_is_cleared(step, seed):
    np.random.seed(seed), torch.manual_seed(seed)
    runs = []
    leaky = audit(lambda frame: runs.append(1) or step(frame, frame), FRAME, HELD)
    assert leaky.verdict == "violated" and len(runs) <= 8
    runs.clear()
    fair = audit(lambda frame: runs.append(1) or step(frame, frame[~HELD]), FRAME, HELD)
    assert (fair.verdict, fair.columns, fair.first_line, len(runs)) == ("not_observed", [], None, 8), fair
    assert STEPS[step] is None or leaky.columns == STEPS[step]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def in_place(frame):
    means = frame[NUMBERS].mean()
    held_out = frame[HELD]
    shuffled = frame.sample(frac=1).reset_index(drop=True)
    for name in NUMBERS:
        frame[name] -= means[name] * (name == NUMBERS[7])
    return learn(frame[NUMBERS], frame), len(held_out), len(shuffled)


def after_the_split(frame):
    train, test = frame[NUMBERS].to_numpy()[~HELD], frame[NUMBERS].to_numpy()[HELD]
    test = test / train.max()
    train = train / np.vstack([train, test]).std()
    return train.mean(0)


def helper(frame):
    ranks = frame[NUMBERS].rank()
    return ranks[~HELD]


def through_a_helper(frame):
    ordered = frame.sort_values("mean area")
    return helper(frame).mean(), len(ordered)


@pytest.mark.parametrize(
    ("fit", "owner", "text", "variable"),
    [
        (in_place, in_place, "-=", "frame"),
        (after_the_split, after_the_split, "vstack", "train"),
        (through_a_helper, helper, "rank()", "ranks"),
    ],
)
@pytest.mark.parametrize("index", [FRAME.index, pd.RangeIndex(300), ["same"] * 300], ids=["labels", "range", "repeats"])
def test_the_first_line(fit, owner, text, variable, index):
    r = audit(fit, FRAME.set_axis(index), HELD)
    line = r.first_line
    assert (line.filename, line.lineno, line.variable) == (__file__, line_of(owner, text), variable)
    assert f"{variable} at test_audit.py:{line.lineno}" in str(r)


def test_no_line_where_training_rows_never_differ():
    assert audit(lambda frame: best_setting(frame, frame), FRAME, HELD).first_line is None


MODELS = [
    RandomForestClassifier(5),
    HistGradientBoostingClassifier(max_iter=5),
    KNeighborsClassifier(algorithm="kd_tree"),
    SVC(),
    GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, cv=2),
]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_results_that_pickle_unstably_and_one_estimator_that_is_fitted_again(model):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    pipeline = make_pipeline(
        make_column_transformer((numbers, ["marker", *NUMBERS]), (OneHotEncoder(), ["clinic"])), model
    )
    for rows, verdict in ((~HELD, "not_observed"), (slice(None), "violated")):
        r = audit(lambda frame, rows=rows: (pipeline.fit(frame[rows], frame["target"][rows]), np.nan), FRAME, HELD)
        assert r.verdict == verdict, r


def awkward_frame():
    rng, length = np.random.default_rng(0), 120
    gaps = rng.random(length) < 0.2
    columns = {
        "text": pd.Series(rng.choice(["a b", "c", "d"], length)).mask(gaps),
        "objects": pd.Series(rng.choice(["a", "b"], length), dtype=object),
        "ordered": pd.Categorical(rng.choice([1, 2], length), [2, 9, 1], ordered=True),
        "nullable": pd.Series(rng.integers(-128, 128, length), dtype="Int8").mask(gaps),
        "arrow": pd.Series(rng.random(length), dtype="float32[pyarrow]").mask(gaps),
        "bytes": rng.integers(256, size=length, dtype="u1"),
        "huge": rng.integers(2**63, 2**64, length, dtype="u8"),
        "half": (6e4 * rng.random(length)).astype("f2"),
        "flag": pd.Series(gaps, dtype="boolean").mask(gaps[::-1]),
        "zoned": pd.Series(pd.date_range("2020", periods=length, tz="Europe/Oslo")).mask(gaps),
        "wait": pd.to_timedelta(rng.integers(9999, size=length), "s"),
        "month": pd.period_range("2020-01", periods=length, freq="M"),
        "bins": pd.cut(rng.random(length), 3),
        "lists": [[n] for n in range(length)],
        "empty": np.nan,
        "endless": np.where(gaps, np.inf, rng.normal(size=length)),
        "class": rng.choice([-1, 3, 70], length),
    }
    frame = pd.DataFrame(columns)
    frame.index = pd.MultiIndex.from_arrays([rng.integers(3, size=length), ["x"] * length], names=["a", "b"])
    return frame


@pytest.mark.filterwarnings("error")
def test_changed_data_is_like_the_real_thing_and_the_real_thing_is_untouched():
    frame, held, given = awkward_frame(), np.arange(120) % 3 == 0, []
    states = random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

    def fit(data):
        given.append(copy.deepcopy(data.assign(lists=data["lists"].map(list))))
        result = data[~held].copy(), random.random(), np.random.rand(), torch.rand(1)
        data["lists"].iloc[0].append("edited")
        del data["text"]
        return result

    assert audit(fit, frame, held).verdict == "not_observed"
    pd.testing.assert_frame_equal(frame, awkward_frame())
    assert states == (random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist())
    for data in given[:-1]:
        pd.testing.assert_frame_equal(data[~held], frame[~held])
        assert set(data["class"]) <= {-1, 3, 70} and data["text"].dropna().isin(frame["text"]).all()
    unchanged = [name for name in frame if all(data[name].equals(frame[name]) for data in given[:-1])]
    assert unchanged == ["empty"]


X, Y = FRAME[NUMBERS].to_numpy(), FRAME["target"].to_numpy()
FORMS = {
    "array": (X, lambda x: x[:, 2], [2]),
    "tensor": (torch.tensor(X).bfloat16(), lambda x: x[:, 2].float(), [2]),
    "images": (X.reshape(-1, 3, 4), lambda x: x[:, 0, 0], [0]),
    "tuple": ((X, Y), lambda data: data[1], [1]),
    "dict": ({"X": FRAME, "y": list(Y.tolist())}, lambda data: data["X"]["marker"].fillna(0), [("X", "marker")]),
    "Series": (FRAME["mean area"], lambda series: series, ["mean area"]),
    "polars": (pl.from_pandas(FRAME), lambda frame: frame["day"].dt.ordinal_day(), ["day"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data(form):
    data, column_of, names = FORMS[form]
    r = audit(lambda data: np.asarray(column_of(data)).mean(), data, np.flatnonzero(HELD))
    assert (r.verdict, r.columns) == ("violated", names)
    assert audit(lambda data: np.asarray(column_of(data))[~HELD].mean(), data, HELD).verdict == "not_observed"


SPLITS = {
    "a date": lambda frame: frame[frame["day"] < "2020-08-08"],
    "a flag": lambda frame: frame[frame["side"] == "train"],
    "ids": lambda frame: frame[~frame["id"].isin(range(1220, 1300))],
    "patients": lambda frame: frame[frame["patient"].isin([f"p{n}" for n in range(55)])],
    "a missing target": lambda frame: frame.dropna(subset="y"),
}


@pytest.mark.parametrize("split", SPLITS)
def test_a_split_by_a_column_is_no_leak(split):
    frame = FRAME.assign(side=np.where(HELD, "test", "train"), id=range(1000, 1300), y=np.where(HELD, np.nan, X[:, 0]))
    frame["patient"] = [f"p{n // 4}" for n in range(300)]
    assert len(SPLITS[split](frame)) == 220
    assert audit(lambda frame: SPLITS[split](frame)[NUMBERS].mean(), frame, HELD).verdict == "not_observed"


def test_a_split_from_the_labels_is_one():
    def split(frame):
        return train_test_split(np.arange(300), stratify=frame["target"], random_state=0)

    r = audit(lambda frame: frame[NUMBERS].iloc[split(frame)[0]].mean(), FRAME, split(FRAME)[1])
    assert r.verdict == "violated" and "target" in r.columns


def test_shared_rows_and_groups_are_printed_and_do_not_change_the_verdict():
    frame = FRAME.iloc[[*range(298), 4, 250]].assign(patient=[*range(299), 7])
    for groups in ("patient", frame["patient"], list(frame["patient"])):
        r = audit(lambda frame: frame[~HELD][NUMBERS].mean(), frame, HELD, groups=groups)
        assert (r.verdict, r.shared_groups) == ("not_observed", [7]) and "groups on both sides: 1 (7)" in str(r)
    r = audit(lambda frame: frame[~HELD][NUMBERS].mean(), frame.drop(columns="patient"), HELD)
    assert r.shared_rows == [298] and "repeat a training row: 1 (298)" in str(r)


def test_a_pretrained_model_is_left_as_it_was():
    model, x = nn.Linear(12, 1), torch.tensor(X).float()
    before = copy.deepcopy(model.state_dict())

    def fine_tune(x):
        model(x[:220]).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        return model

    assert audit(fine_tune, x, HELD).verdict == "not_observed"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_errors_from_fit():
    def frozen(x):
        assert (x == X).all(), "the checksum is wrong"
        return x[:220]

    r = audit(frozen, X, HELD)
    assert r.verdict == "inconclusive" and "raised only on changed data" in r.reason and "checksum" in r.reason
    with pytest.raises(ZeroDivisionError):
        audit(lambda x: 1 / 0, X, HELD)


@pytest.mark.parametrize("held_out", [[], HELD & False, HELD | True, HELD[1:], [300], HELD.astype(int), [0.5], None])
def test_a_wrong_held_out(held_out):
    with pytest.raises(ValueError, match="held_out"):
        audit(pytest.fail, X, held_out)


def test_columns_are_found_in_few_runs_and_only_on_demand():
    runs, wide = [], np.random.default_rng(0).normal(size=(300, 256))
    r = audit(lambda x: runs.append(1) or x[:, 77].max(), wide, HELD)
    assert len(runs) <= 8 and r.columns == [77] and r.columns == [77] and len(runs) <= 8 + 2 * 8 + 4


def test_it_needs_no_optional_library(run_python):
    printed = run_python("""
        import sys
        sys.modules.update(dict.fromkeys(["pandas", "polars", "sklearn", "scipy"]))
        import numpy as np
        from tensorkit import audit

        def fit(x):
            centred = x - x.mean()
            return centred[:6].sum()

        print(audit(fit, np.linspace(-1, 1, 9), [6, 7, 8]).first_line)
    """)
    assert printed == "centred at script.py:8"


def test_a_leak_through_the_gaps():
    frame = FRAME[NUMBERS].assign(late=np.where(np.arange(300) < 240, X[:, 0], np.nan))
    assert audit(lambda frame: frame.dropna(axis=1)[~HELD].mean(), frame, HELD).columns == ["late"]


def test_a_split_of_the_named_groups_inside_fit_is_no_leak():
    def split(frame):
        return next(GroupShuffleSplit(random_state=0).split(frame, groups=frame["patient"]))

    frame = FRAME.assign(patient=np.arange(300) % 12)
    r = audit(lambda frame: frame[NUMBERS].iloc[split(frame)[0]].mean(), frame, split(frame)[1], groups="patient")
    assert (r.verdict, r.shared_groups) == ("not_observed", [])
