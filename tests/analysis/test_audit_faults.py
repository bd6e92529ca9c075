"""What a verdict must not depend on: the order of columns, how values are held, or what a model keeps beside them."""

import inspect
import runpy

import lightning
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from imblearn.over_sampling import SMOTE, RandomOverSampler
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_selection import SelectKBest, f_classif, f_regression
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.model_selection import KFold, train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from xgboost import XGBRegressor

from tensorkit import audit

pytestmark = pytest.mark.filterwarnings("ignore")
FRAME = load_diabetes(as_frame=True).frame[:200]
FEATURES = list(FRAME.columns[:-1])
TAIL, SCATTERED = np.arange(200) >= 160, np.arange(200) % 5 == 2


def learn(frame, held=TAIL):
    return Ridge().fit(frame[~held].drop(columns="target"), frame["target"][~held])


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


@pytest.mark.parametrize("k", [1, 3, 8])
@pytest.mark.parametrize(("load", "score"), [(load_diabetes, f_regression), (load_breast_cancer, f_classif)])
def test_feature_selection_is_found_in_any_order_of_columns(load, score, k):
    frame = load(as_frame=True).frame[:200]
    features = list(frame.columns[:-1])

    def fit(frame):
        return SelectKBest(score, k=k).fit(frame[features], frame["target"]).get_support()

    orders = [[*features, "target"], ["target", *features], [*features[4:], "target", *features[:4]]]
    reports = [audit(fit, frame[order], TAIL) for order in orders]
    assert {(r.verdict, r.reason) for r in reports} == {("violated", reports[0].reason)}


def days(format):
    return pd.date_range("2020-01-01", periods=200).strftime(format).tolist()


TEXTS = {
    "commas": ([f"{n * 37 % 200 + 10},5" for n in range(200)], lambda s: s.str.replace(",", ".").astype(float)),
    "dollars": ([f"${n * 37 % 200 + 10}" for n in range(200)], lambda s: s.str[1:].astype(float)),
    "ISO dates": (days("%Y-%m-%d"), lambda s: pd.to_datetime(s).astype("int64")),
    "dotted dates": (days("%d.%m.%Y"), lambda s: pd.to_datetime(s, dayfirst=True).astype("int64")),
    "years": (np.arange(1800, 2000), lambda s: s),
}


@pytest.mark.parametrize("held", [TAIL, SCATTERED], ids=["tail", "scattered"])
@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler])
@pytest.mark.parametrize("kind", TEXTS)
def test_a_scaler_on_figures_that_look_like_ids(kind, scaler, held):
    values, parse = TEXTS[kind]
    frame = pd.DataFrame({"x": values, "target": FRAME["target"]})

    def fit(frame, seen):
        x = parse(frame["x"]).to_frame()
        return learn(frame.assign(x=scaler().fit(x[seen]).transform(x)), held)

    assert audit(lambda frame: fit(frame, slice(None)), frame, held).verdict == "violated"
    assert audit(lambda frame: fit(frame, ~held), frame, held).verdict == "not_observed"


def test_figures_as_text_in_polars_and_numpy():
    texts = TEXTS["commas"][0]
    for data in (pl.Series("x", texts), np.array(texts), texts, pd.Series(texts, dtype=object)):
        assert audit(lambda x: max(float(t.replace(",", ".")) for t in x), data, [1, 2]).verdict == "violated"


@pytest.mark.parametrize(("in_training", "in_held_out"), [(85, 7), (75, 35)])
def test_columns_dropped_by_their_share_of_gaps(in_training, in_held_out):
    frame = FRAME.copy()
    frame.loc[[*range(in_training), *range(160, 160 + in_held_out)], "bmi"] = np.nan

    def fit(frame, seen):
        return learn(frame.loc[:, frame[seen].isna().mean() < 0.5].fillna(0))

    assert audit(lambda frame: fit(frame, slice(None)), frame, TAIL).columns == ["bmi"]
    assert audit(lambda frame: fit(frame, ~TAIL), frame, TAIL).verdict == "not_observed"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_an_honest_lasso(seed):
    rng = np.random.default_rng(seed)
    x = np.hstack([rng.normal(size=(1459, 40)), rng.random((1459, 240)) < 0.1])
    frame = pd.DataFrame(x).add_prefix("x").assign(target=x @ rng.normal(size=280) + rng.normal(size=1459))
    held = np.arange(1459) >= 1100

    def fit(frame):
        model = Lasso(0.005).fit(frame[~held].drop(columns="target"), frame["target"][~held])
        return model

    assert audit(fit, frame, held).verdict == "not_observed"


def neighbours(x, y):
    model = KNeighborsRegressor(algorithm="kd_tree", leaf_size=2).fit(x[~TAIL], y[~TAIL])
    model.predict(x[TAIL])
    return model


def boosting(x, y, **options):
    model = XGBRegressor(n_estimators=30, max_depth=2, n_jobs=1, **options)
    return model.fit(x[~TAIL], y[~TAIL], eval_set=[(x[TAIL], y[TAIL])], verbose=False)


def tuned_afterwards(x, y):
    model = Ridge().fit(x[~TAIL], y[~TAIL])
    model.offset_ = (y[TAIL] - model.predict(x[TAIL])).mean()
    return model


def validated(x, y):
    model = HistGradientBoostingRegressor(max_iter=40, early_stopping=True, n_iter_no_change=2)
    return model.fit(x[~TAIL], y[~TAIL], X_val=x[TAIL], y_val=y[TAIL])


def weighted_out(x, y):
    return {
        "model": HistGradientBoostingRegressor(max_iter=3).fit(x[~TAIL], y[~TAIL], sample_weight=y[~TAIL] / y.max())
    }


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(10, 1)

    def training_step(self, batch):
        return (self.line(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def lightning_module(x, y):
    rows = TensorDataset(torch.tensor(x.to_numpy()).float(), torch.tensor(y.to_numpy()).float())
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    model, loaders = Regressor(), [DataLoader(Subset(rows, np.flatnonzero(side)), 80) for side in (~TAIL, TAIL)]
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(model, *loaders)
    return model


KEEPERS = {
    "neighbours": (neighbours, "not_observed"),
    "logged": (boosting, "not_observed"),
    "Lightning": (lightning_module, "not_observed"),
    "stopped": (lambda x, y: boosting(x, y, early_stopping_rounds=2), "violated"),
    "validated": (validated, "violated"),
    "tuned afterwards": (tuned_afterwards, "violated"),
    "weighted": (weighted_out, "violated"),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_what_a_model_keeps_counts_only_if_it_was_learnt(name):
    fit, verdict = KEEPERS[name]
    r = audit(lambda frame: fit(frame[FEATURES], frame["target"]), FRAME, TAIL)
    assert r.verdict == verdict, r


def test_a_private_number_of_a_module_counts():
    def fit(x):
        model = nn.Linear(1, 1)
        model._scale = x.std()
        return model

    assert audit(fit, FRAME["bmi"].to_numpy(), TAIL).verdict == "violated"


def test_a_compiled_model_is_audited_like_any_other():
    def fit(x):
        return torch.compile(lambda x: x[:160].mean() + 1, backend="eager", fullgraph=True)(x)

    assert audit(fit, torch.tensor(FRAME.to_numpy()), TAIL).verdict == "not_observed"


IDS = np.random.default_rng(0).permutation(5000)[:200]
GAPPY = FRAME.assign(id=IDS, name=[f"{n}x" for n in IDS], bmi=FRAME["bmi"].mask(np.arange(200) % 9 == 0))
SPLITS = {
    "scattered ids": lambda frame: frame[~frame["id"].isin(IDS[SCATTERED])],
    "their names": lambda frame: frame[~frame["name"].isin(GAPPY["name"][SCATTERED])],
    "a remainder": lambda frame: frame[frame["id"] % 5 != 0],
    "dropna": lambda frame: train_test_split(frame.dropna(), random_state=0)[0],
    "dropna and a cut": lambda frame: (kept := frame.dropna()).iloc[: int(0.8 * len(kept))],
    "a fixed limit": lambda frame: train_test_split(frame[frame["bp"] < 0.1], random_state=0)[0],
    "a sample": lambda frame: frame.dropna().sample(frac=0.8, random_state=0),
}


@pytest.mark.parametrize("split", SPLITS)
def test_a_split_that_our_change_moves_is_not_accused_and_hides_no_leak(split):
    training = SPLITS[split](GAPPY).index
    seen = {"a fixed limit": GAPPY["bp"] < 0.1}.get(split, GAPPY["bmi"].notna() | (split in list(SPLITS)[:3]))
    held = ~GAPPY.index.isin(training) & seen

    def fit(frame):
        train = SPLITS[split](frame)
        return Ridge().fit(train[FEATURES].fillna(0), train["target"])

    assert (r := audit(fit, GAPPY, held)).verdict == "not_observed", r
    assert (
        audit(lambda frame: fit(frame.assign(age=frame["age"] - frame["age"].mean())), GAPPY, held).verdict
        == "violated"
    )


def test_a_split_by_ids_in_one_line_of_numpy():
    data = np.column_stack([IDS, FRAME["bmi"]])
    assert audit(lambda x: x[~np.isin(x[:, 0], IDS[SCATTERED]), 1].mean(), data, SCATTERED).verdict != "violated"


def scales_fairly(frame):
    train, _ = train_test_split(frame, random_state=0)
    return Ridge().fit(StandardScaler().fit_transform(train[FEATURES]), train["target"])


def test_a_wrong_held_out_is_named_and_a_right_one_is_not():
    right = train_test_split(np.arange(200), random_state=0)[1]
    for wrong in (TAIL, np.setdiff1d(np.arange(200), right), [*right, 0, 1, 2, 3]):
        assert "held_out may be wrong" in audit(scales_fairly, FRAME, wrong).reason
    r = audit(lambda frame: scales_fairly(frame / frame.std()), FRAME, right)
    assert r.verdict == "violated" and "held_out" not in r.reason


@pytest.mark.parametrize("rows", [FRAME, GAPPY], ids=["all rows", "some dropped"])
def test_a_leak_through_the_rows_of_one_class_does_not_blame_held_out(rows):
    def fit(frame):
        frame = frame[[*FEATURES, "target"]].dropna()
        ill = frame[frame["target"] > 220]
        centred = frame - ill.mean()
        train = centred[~TAIL[frame.index]]
        return train.mean()

    r = audit(fit, rows, TAIL)
    assert r.verdict == "violated" and "held_out" not in r.reason
    assert "held_out may be wrong" in audit(fit, rows, np.roll(TAIL, -20)).reason


@pytest.mark.parametrize("sampler", [SMOTE, RandomOverSampler])
def test_the_line_after_oversampling(sampler):
    def fit(frame):
        x, y = sampler(random_state=0).fit_resample(frame[FEATURES], frame["high"])
        keep = np.r_[~TAIL, np.ones(len(x) - 200, bool)]
        return LogisticRegression().fit(x[keep], y[keep])

    assert audit(fit, FRAME.assign(high=FRAME["target"] > 220), TAIL).first_line.lineno == line_of(fit, "resample")


def test_the_earlier_of_two_leaks():
    def fit(frame):
        plotted = frame / frame.std()
        frame["bmi"] = frame["bmi"] / frame["bmi"].max()
        frame["age"] = frame["age"] - frame["age"].mean()
        print(len(plotted))
        return learn(frame)

    assert FRAME["bmi"].argmax() < 160
    assert audit(fit, FRAME, TAIL).first_line.lineno == line_of(fit, "max()")


def test_a_line_at_the_top_level_of_a_script(tmp_path):
    script = tmp_path / "prepare.py"
    script.write_text("rows = data[:]\nscaled = (\n    rows\n    / rows.std()\n)\nmodel = learn(scaled)\n")
    r = audit(lambda frame: runpy.run_path(script, {"data": frame, "learn": learn})["model"], FRAME, TAIL)
    assert (r.first_line.lineno, r.first_line.variable) == (2, "scaled")


def test_the_recipe_for_cross_validation():
    train, held = next(KFold(5, shuffle=True, random_state=0).split(FRAME))
    assert audit(lambda frame: frame.iloc[train].mean(), FRAME, held).ok
