"""What a step is, in loops of many styles: each is stopped, and its report is right line by line."""

import sys
import textwrap

import pytest

from tensorkit.base.run_script import read_program
from tensorkit.cli.running import watch
from tensorkit.cli.syncs import SyncWatcher

HEAD = """\
import itertools, torch
from torch import nn
from torch.utils.data import DataLoader
model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).cuda(), torch.ones(4, 2).cuda()
turns = range(100_000)
"""
SGD = "optimiser = torch.optim.SGD(model.parameters())\n"


@pytest.fixture
def syncs(tmp_path, monkeypatch):
    """Watch a script in this process. Its report gets the `status`, and the `lines` that are marked as findings."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(script, steps=4, head=HEAD, allow=()):
        source = head + textwrap.dedent(script)
        (tmp_path / "train.py").write_text(source)
        report, status = watch(read_program(tmp_path / "train.py"), [], SyncWatcher(steps, list(allow), strict=False))
        report.status = status
        report.lines = {number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# syncs")}
        return report

    return run


# Each has the words for its extent, and how often each of its lines must be counted.
LOOPS = {
    "an optimiser for each parameter": (
        """
        optimisers = [torch.optim.SGD([each]) for each in [*model.parameters()]]
        for _ in turns:
            loss = model(x).sum()
            loss.backward()
            for each in optimisers: each.step()
            loss.item()  # syncs
        """,
        "4 optimiser steps",
        4,
    ),
    "optimisers that step inside the backward pass": (
        """
        optimisers = {each: torch.optim.SGD([each]) for each in model.parameters()}
        for each in optimisers: each.register_post_accumulate_grad_hook(lambda weight: optimisers[weight].step())
        for _ in turns:
            loss = model(x).sum()
            loss.backward()
            loss.item()  # syncs
        """,
        "4 optimiser steps",
        4,
    ),
    "accumulation": (
        """
        optimiser = torch.optim.SGD(model.parameters())
        for turn in turns:
            loss = model(x).sum()
            loss.backward()
            if turn % 16 == 15:
                optimiser.step()
                loss.item()  # syncs
        """,
        "4 optimiser steps",
        4,
    ),
    "a GAN": (
        """
        critic = nn.Linear(1, 1).cuda()
        first, second = torch.optim.Adam(critic.parameters()), torch.optim.Adam(model.parameters())
        for _ in turns:
            critic(model(x).detach()).sum().backward()
            first.step()
            loss = critic(model(x)).sum()
            loss.backward()
            second.step()
            loss.item()  # syncs
        """,
        "4 optimiser steps",
        4,
    ),
    "an optimiser that wraps another": (
        """
        class Lookahead(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(inner.param_groups, {})
                self.inner = inner
            def step(self): self.inner.step()
        optimiser = Lookahead(torch.optim.SGD(model.parameters()))
        for _ in turns:
            model(x).sum().backward()
            optimiser.step()
            x.cpu()  # syncs
        """,
        "4 optimiser steps",
        4,
    ),
    "a subclass of an optimiser": (
        """
        torch.optim.SGD(model.parameters())
        class Noisy(torch.optim.SGD):
            def step(self): super().step()
        optimiser = Noisy(model.parameters())
        for _ in turns:
            model(x).sum().backward()
            optimiser.step()
            x.cpu()  # syncs
        """,
        "4 optimiser steps",
        4,
    ),
    "a new optimiser in each turn": (
        """
        for _ in turns:
            model(x).sum().backward()
            torch.optim.SGD(model.parameters()).step()
            x.cpu()  # syncs
        """,
        "4 optimiser steps",
        4,
    ),
    "steps that GradScaler skips": (
        """
        optimiser, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler()
        for turn in turns:
            optimiser.zero_grad()
            scaler.scale(model(x).sum() * (float("inf") if turn < 8 else 1)).backward()
            scaler.step(optimiser)  # syncs
            scaler.update()
        """,
        "4 optimiser steps",
        12,
    ),
    "a closure": (
        """
        optimiser = torch.optim.LBFGS(model.parameters(), lr=0.01)
        def closure():
            optimiser.zero_grad()
            loss = model(x).square().sum()
            loss.backward()
            return loss
        for _ in turns:
            optimiser.step(closure)  # syncs
        """,
        "4 optimiser steps",
        None,
    ),
    "rollouts before each update": (
        """
        optimiser = torch.optim.SGD(model.parameters())
        for _ in turns:
            for _ in range(30):
                model(x).argmax().item()  # syncs
            for _ in range(8):
                model(x).sum().backward()
                optimiser.step()
        """,
        "4 optimiser steps",
        30,
    ),
    "an evaluation before the optimiser is made": (
        """
        def run():
            optimiser = torch.optim.SGD(model.parameters())
            for _ in turns:
                model(x).sum().backward()
                optimiser.step()
                x.cpu()  # syncs
        for _ in range(20): model(x)
        run()
        """,
        "4 optimiser steps",
        4,
    ),
    "updates by hand": (
        """
        for _ in turns:
            loss = model(x).sum() + model(x).sum()
            loss.backward()
            for each in model.parameters(): each.data -= 0.01 * each.grad
            loss.item()  # syncs
        """,
        "4 backward passes",
        4,
    ),
    "plain tensors": (
        """
        weight = torch.ones(2, device="cuda", requires_grad=True)
        for _ in turns:
            loss = (x @ weight).sum()
            weight.data -= 0.01 * torch.autograd.grad(loss, weight)[0]
            loss.item()  # syncs
        """,
        "4 backward passes",
        4,
    ),
    "generation": (
        """
        def sample(train_text):
            for _ in turns:
                model(x).argmax().item()  # syncs
        train_text = "abc"
        with torch.no_grad(): sample(train_text)
        """,
        "4 model calls",
        4,
    ),
    "a search with no gradients": (
        """
        class Trainer:
            def fit(self):
                for _ in turns:
                    model(x).sum().item()  # syncs
        Trainer().fit()
        """,
        "4 model calls",
        4,
    ),
    "an encoder, and then a loop of two models": (
        """
        encoder, head = nn.Linear(2, 2).cuda(), nn.Linear(1, 1).cuda()
        encoded = encoder(x)
        for _ in turns:
            head(model(encoded)).cpu()  # syncs
        """,
        "4 model calls",
        3,
    ),
    "a call of forward": (
        """
        for _ in turns:
            model.forward(x).cpu()  # syncs
        """,
        "4 model calls",
        4,
    ),
    "a transform that has buffers": (
        """
        transform = nn.BatchNorm1d(2).eval()
        for batch in DataLoader(x.cpu().repeat(999, 1), 16, collate_fn=lambda rows: [transform(r[None]) for r in rows]):
            model(x).cpu()  # syncs
        """,
        "4 model calls",
        4,
    ),
    "a compiled model": (
        """
        optimiser, compiled = torch.optim.SGD(model.parameters()), torch.compile(model)
        for _ in turns:
            loss = compiled(x).sum()
            loss.backward()
            optimiser.step()
            loss.item()  # syncs
        """,
        "4 optimiser steps",
        4,
    ),
}


@pytest.mark.parametrize("style", LOOPS)
def test_a_loop_is_stopped_after_whole_turns(syncs, style):
    script, extent, count = LOOPS[style]
    report = syncs(script)
    assert (report.status, report.steps) == (1, 4) and f"in the first {extent}" in report.reason, report
    assert {row.lineno for row in report.syncs} == report.lines and not report.seldom
    assert count is None or {row.count for row in report.syncs} == {count}


@pytest.mark.parametrize("style", [name for name, (script, *_) in LOOPS.items() if "optimiser)  #" not in script])
def test_the_same_loop_passes_without_its_sync(syncs, style):
    script = LOOPS[style][0].replace(".item()  # syncs", "").replace(".cpu()  # syncs", "")
    report = syncs(script.replace("LBFGS", "SGD"))
    assert (report.status, report.steps) == (0, 4), report


GPT = """
from transformers import GPT2Config, GPT2LMHeadModel
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
"""
# Each has the words for its extent, the user's line that leads into the library, and the count of a row there.
LIBRARIES = {
    "Accelerate, with accumulation": (
        """
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=5)
optimiser, loader = torch.optim.SGD(model.parameters()), DataLoader(torch.ones(999, 2))
model, optimiser, loader = accelerator.prepare(model, optimiser, loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).sum())
        optimiser.step()
""",
        "4 optimiser steps",
        "for batch in loader:",
        20,
    ),
    "generate": (
        GPT + "model.cuda().generate(x[:1].long(), min_new_tokens=99, max_new_tokens=99, pad_token_id=0)",
        "4 model calls",
        "model.cuda().generate(",
        4,
    ),
    "a Trainer that evaluates first": (
        GPT
        + """
from transformers import Trainer, TrainingArguments
rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 200
trainer = Trainer(model, TrainingArguments("out", gradient_accumulation_steps=3, report_to=[]), train_dataset=rows)
trainer.evaluate(rows)
trainer.train()
""",
        "4 optimiser steps",
        "trainer.train()",
        24,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", LIBRARIES)
def test_a_loop_in_a_library_is_counted_and_shows_the_users_line(command, case):
    script, extent, line, count = LIBRARIES[case]
    report = command("syncs", "--json", "--steps", 4, "train.py", script=HEAD + script).report
    (lineno,) = [number for number, text in enumerate((HEAD + script).splitlines(), 1) if text.startswith(line)]
    assert f"in the first {extent}" in report["reason"]
    assert count in [row["count"] for row in report["syncs"] if row["via"][1] == lineno], report


def test_a_loop_with_no_model_is_stopped_by_its_syncs(syncs):
    report = syncs("for _ in turns:\n    x.sum().item()  # syncs", steps=1)
    assert report.status == 1 and [(row.lineno, row.count) for row in report.syncs] == [(*report.lines, 1001)]


TURN = "model(x).sum().backward(); optimiser.step()"
UNEARNED = {
    "the CPU": (f"model.cpu(); x = x.cpu()\n{SGD}for _ in turns: {TURN}; x.sum().item()", "never used the GPU"),
    "generation on the CPU": ("model.cpu(); x = x.cpu()\nfor _ in turns: model(x)", "never used the GPU"),
    "no loop": ("print(x.sum().item())", "no model was called"),
    "an empty loop": (f"{SGD}for _ in []: {TURN}", "no model was called"),
    "one step": (f"{SGD}for _ in range(1): {TURN}; x.sum().item()", "no second step"),
    "one step of many optimisers": (
        "optimisers = [torch.optim.SGD([each]) for each in model.parameters()]\n"
        "model(x).sum().backward()\nfor each in optimisers: each.step()",
        "no second step",
    ),
    "one step after many calls": (f"{SGD}for _ in range(9): model(x)\n{TURN}", "no second step"),
    "an early exit": (f"{SGD}for _ in turns: {TURN}; raise SystemExit", "no second step"),
    "an optimiser that never steps": (f"{SGD}for _ in range(9): model(x)", "no optimiser stepped"),
    "accumulation that ends before its step": (
        f"{SGD}for _ in range(3): model(x).sum().backward()",
        "no optimiser stepped",
    ),
    "another thread": (
        f"import threading\n{SGD}def run():\n    for _ in range(3): {TURN}\n"
        "(thread := threading.Thread(target=run)).start(); thread.join()",
        "another thread",
    ),
}


@pytest.mark.parametrize("case", UNEARNED)
def test_a_run_that_could_have_found_nothing_is_no_pass(syncs, case):
    script, reason = UNEARNED[case]
    report = syncs(script)
    assert (report.status, report.verdict) == (3, "unknown") and reason in report.reason, report


def test_waiting_for_a_step_has_an_end(syncs):
    report = syncs(f"{SGD}layer = model[0]\nfor _ in turns: layer(x)", steps=2)
    assert report.status == 3 and "no optimiser stepped in the first 2000 model calls" in report.reason


def test_set_up_is_one_line_however_often_it_runs(syncs):
    script = """
    batches = [torch.ones(4, 2).cuda() for _ in range(30)]
    def size(): return x.sum().item()
    size(); size()
    optimiser = torch.optim.SGD(model.parameters())
    for step, batch in enumerate(batches):
        model(batch).sum().backward()
        optimiser.step()
        if step % 100 == 0: x.tolist()
    """
    report = syncs(script)
    assert report.status == 0 and [row.op for row in report.seldom] == ["tolist"]
    assert repr(report).endswith("\n\nSet-up: 37 syncs at 3 lines. --json lists them.")
    assert [row["count"] for row in report.to_dict()["once"]] == [5, 30, 2]


def test_a_thread_that_prefetches_has_the_gpu_and_makes_no_finding(syncs):
    script = """
    import threading
    def fetch(): made.append(torch.ones(4, 2).cuda())
    for _ in turns:
        made, thread = [], threading.Thread(target=fetch)
        thread.start(); thread.join()
        model(made[0])
    """
    assert syncs(script).status == 0


def test_a_batch_that_was_never_moved_is_an_error_with_its_line(syncs, capsys):
    assert syncs(f"{SGD}for _ in turns:\n    model(torch.ones(4, 2))").status == 2
    error = capsys.readouterr().err
    assert 'train.py", line 8' in error and "same device" in error


def test_a_glob_that_matched_nothing_is_listed(syncs):
    report = syncs("def log(): x.cpu()\nfor _ in turns: model(x); log()", allow=["*.log", "*.lgo"])
    assert report.status == 0 and report.unmatched == ["--allow '*.lgo'"] and "'*.lgo'" in repr(report)


def test_an_error_in_the_loop_has_its_line(syncs, capsys):
    report = syncs(f"{SGD}for turn in turns:\n    {TURN}\n    if turn == 2: model(x.T)")
    assert (report.status, report.verdict) == (2, "unknown")
    assert 'train.py", line 9' in capsys.readouterr().err


def test_a_script_that_exits_when_it_is_stopped_has_not_failed(syncs):
    assert syncs(f"{SGD}try:\n    for _ in turns: {TURN}\nexcept BaseException: raise SystemExit(1)").status == 0


STUBBORN = {
    "a bare except": f"while True:\n    try: {TURN}; x.cpu()\n    except: continue",
    "a thread that never ends": "import threading\nthreading.Thread(target=threading.Event().wait).start()\n"
    f"while True: {TURN}; x.cpu()",
    "a process that never ends": "import multiprocessing as mp, signal\nmp.Process(target=signal.pause).start()\n"
    f"while True: {TURN}; x.cpu()",
    "a process that calls a model": "import multiprocessing\n"
    "def act():\n    layer = nn.Linear(1, 1)\n    for _ in range(4100): layer(torch.ones(1))\n"
    "actor = multiprocessing.Process(target=act); actor.start(); actor.join(); assert actor.exitcode == 0\n"
    f"while True: {TURN}; x.cpu()",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", STUBBORN)
def test_the_command_ends_whatever_the_script_has_left_running(command, case):
    done = command("syncs", "--json", "--steps", 4, "train.py", script=HEAD + SGD + STUBBORN[case])
    assert (done.returncode, done.report["steps"], len(done.report["syncs"])) == (1, 4, 1), done.stderr
