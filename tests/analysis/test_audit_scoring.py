"""What an audit makes of the ways in which scripts score their models."""

import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tensorkit import audit, audit_script

START = """\
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.neighbors import KNeighborsClassifier as Near
frame = pd.read_csv("plants.csv")
x, y = frame.drop(columns="tall").to_numpy(), frame["tall"].to_numpy()
x, x_test, y, y_test = train_test_split(x, y, test_size=60, random_state=0)
"""
VALID = "x, x_valid, y, y_valid = train_test_split(x, y, random_state=0)\n"


def plants(rows=300):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 4)), columns=["sun", "rain", "soil", "wind"])
    return frame.assign(tall=(frame["sun"] + rng.normal(size=rows) > 0).astype(int))


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plants().to_csv("plants.csv", index=False)


def audited(*parts):
    Path("script.py").write_text("".join(map(textwrap.dedent, parts)))
    return audit_script("script.py")


BOOSTED = """
    import lightgbm
    model = lightgbm.LGBMRegressor(n_jobs=1, verbose=-1)
    model.fit(x, y, eval_set=[(x_{0}, y_{0})], callbacks=[lightgbm.{1}(5)])
    print(model.score(x_test, y_test))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "watched", "callback", "verdict"),
    [
        ("", "test", "early_stopping", "violated"),
        ("x, y = x[:60], y[:60]\n", "test", "early_stopping", "violated"),
        ("", "test", "log_evaluation", "not_observed"),
        (VALID, "valid", "early_stopping", "not_observed"),
    ],
)
def test_an_eval_set_counts_only_if_test_rows_stop_the_fit(before, watched, callback, verdict):
    pytest.importorskip("lightgbm")
    r = audited(START, before, BOOSTED.format(watched, callback))
    assert r.verdict == verdict, r


@pytest.mark.slow
def test_rows_are_followed_through_a_long_list():
    for number in range(15):
        plants()[number::15].to_csv(f"part{number}.csv", index=False)
    parts = "parts = [pd.read_csv(f'part{n}.csv') for n in range(15)]\nframe = pd.concat(parts, ignore_index=True)"
    start = START.replace('frame = pd.read_csv("plants.csv")', parts + "\nframe['sun'] -= frame['sun'].mean()")
    r = audited(start, "Ridge().fit(x, y).score(x_test, y_test)")
    assert r.verdict == "violated" and "mean()" in r.first_line.text, r


KEEPS_BEST = """
    best = 0
    for k in (1, 3, 9, 27):
        accuracy = accuracy_score(y_test, Near(k).fit(x, y).predict(x_test))
        if accuracy > best:
            best = accuracy
"""
CHOICES = {
    "if": KEEPS_BEST,
    "max": """
        def main():
            best = 0
            for k in (1, 3, 9):
                best = max(best, Near(k).fit(x, y).score(x_test, y_test))
        main()
    """,
    "argmax": """
        scores = np.zeros(12)
        for k in range(12):
            scores[k] = (Near(k + 1).fit(x, y).predict(x_test) == y_test).mean()
        print(scores.argmax() + 1)
    """,
}
HONEST = {
    "prints": """
        import time
        scores, times = [], []
        for alpha in (0.1, 10.5, 200.5):
            start = time.time()
            guess = Ridge(alpha).fit(x, y).predict(x_test)
            scores.append(accuracy_score(y_test, guess > 0.5))
            times.append(time.time() - start)
            low, high = min(y_test.min(), guess.min()), max(y_test.max(), guess.max())
        print(scores, np.mean(scores), max(times))
    """,
    "cross-validation": """
        scores = {k: cross_val_score(Near(k), x, y, cv=3).mean() for k in (1, 3, 9)}
        print(Near(max(scores, key=scores.get)).fit(x, y).score(x_test, y_test))
    """,
    "validation": VALID
    + textwrap.dedent("""
        results = []
        for k in (1, 3, 9):
            model = Near(k).fit(x, y)
            results.append((model.score(x_valid, y_valid), model.score(x_test, y_test)))
        print(max(results))
    """),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHOICES)
def test_keeping_the_best_test_score_is_a_doubt(name):
    r = audited(START, CHOICES[name])
    assert r.verdict == "inconclusive" and "the test rows chose among models at script.py" in r.reason, r


@pytest.mark.slow
@pytest.mark.parametrize("name", HONEST)
def test_other_uses_of_several_scores_are_cleared(name):
    r = audited(START, HONEST[name])
    assert r.verdict == "not_observed", r


def test_a_function_on_tripled_rows_is_inconclusive():
    tripled, is_held = pd.concat([plants(100)] * 3).sample(frac=1, random_state=0), np.arange(300) < 60
    r = audit(lambda frame: frame[~is_held].mean(), tripled, is_held)
    assert r.verdict == "inconclusive" and "beyond chance" in r.reason
    assert r.shared_rows == np.flatnonzero(tripled.index[:60].isin(tripled.index[60:])).tolist()


@pytest.mark.slow
def test_a_file_of_tripled_rows_is_inconclusive():
    pd.concat([plants(100)] * 3).to_csv("plants.csv", index=False)
    r = audited(START, "Near(1).fit(x, y).score(x_test, y_test)")
    assert r.verdict == "inconclusive" and f"{len(r.shared_rows)} of the 60 held-out rows equal" in r.reason, r
    assert "repeat a training row" in str(r)


NETWORK = """
    import torch
    from torch.utils.data import DataLoader, TensorDataset
    class Net(torch.nn.Linear):
        def forward(self, rows):
            return super().forward(rows)
    x, x_test = torch.tensor(x).float(), torch.tensor(x_test).float()
    y, y_test = torch.tensor(y), torch.tensor(y_test)
    model = Net(4, 2)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for rows, classes in DataLoader(TensorDataset(x, y), 32, shuffle=True):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(rows), classes).backward()
        optimiser.step()
"""


@pytest.mark.slow
def test_different_rows_with_equal_values_are_not_copies():
    rng = np.random.default_rng(0)
    grades = pd.DataFrame(rng.integers([2, 3, 6, 40], size=(800, 4)), columns=["sun", "rain", "soil", "wind"])
    grades.assign(tall=rng.integers(2, size=800)).to_csv("plants.csv", index=False)
    scoring = "for rows, _ in DataLoader(TensorDataset(x_test, y_test), 32):\n    model(rows)"
    r = audited(START.replace("=60", "=200"), NETWORK, scoring)
    assert r.verdict == "not_observed" and r.shared_rows, r


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "call"),
    [
        ("model = Ridge().fit(x, y)\n", "model.predict(row.reshape(1, -1))"),
        ("model = Ridge().fit(x, y)\n", "model.predict([row])"),
        (NETWORK, "model(row)"),
        (NETWORK, "model(row.unsqueeze(0))"),
    ],
    ids=["reshaped", "in a list", "a vector", "a batch of one"],
)
def test_rows_scored_one_at_a_time_are_counted_at_the_call(fit, call):
    r = audited(START, fit, f"for row in x_test:\n    {call}")
    last = len(Path("script.py").read_text().splitlines())
    assert (r.verdict, r.held_out) == (
        "not_observed",
        [f"60 of the 300 rows of plants.csv, scored at script.py:{last}"],
    )
