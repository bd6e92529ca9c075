"""Planted leaks are caught and located, and their correct twins raise no alarm."""

import itertools
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tensorkit import get_provenance, probe, track_provenance, tracking
from tensorkit.base import reports

BATCH, LENGTH, WIDTH = 3, 8, 16
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
IS_PADDING = torch.arange(LENGTH) >= 6
NO_PADDING = IS_PADDING[:, None] | ~IS_PADDING
ONE_WRONG_CELL = CAUSAL.clone()
ONE_WRONG_CELL[2, 6] = True


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def attention(mask, fill=-math.inf):
    def attend(x, project):
        query, key, value = project(x).chunk(3, -1)
        scores = (query @ key.mT / math.sqrt(WIDTH)).masked_fill(~mask, fill)
        return x + scores.softmax(-1) @ value

    return Apply(attend, nn.Linear(WIDTH, 3 * WIDTH))


def over_time(module):
    return Apply(lambda x, module: module(x.mT).mT, module)


def fft_convolution(size, offset=0):
    kernel = torch.randn(LENGTH, WIDTH)

    def convolve(x):
        spectrum = torch.fft.rfft(x.float() + offset, size, dim=1) * torch.fft.rfft(kernel, size, dim=0)
        return (torch.fft.irfft(spectrum, size, dim=1)[:, :LENGTH] - offset * kernel.cumsum(0)).to(x.dtype)

    return Apply(convolve)


def routed(x, router, *experts):
    """Each expert gets a batch whose size depends on every position, which changes its rounding."""
    choice, output = router(x).argmax(-1), torch.zeros_like(x)
    for number, expert in enumerate(experts):
        output[choice == number] = expert(x[choice == number])
    return output


def encoder_layer():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True).eval()
    return Apply(torch.no_grad()(lambda x, layer: layer(x, ~CAUSAL)), layer)


def conv():
    return over_time(nn.Conv1d(WIDTH, WIDTH, 3, padding=1))


FAULTS = {
    "off-by-one mask": (lambda: attention(torch.ones_like(CAUSAL).tril(1)), 1, "causal"),
    "one wrong cell": (lambda: attention(ONE_WRONG_CELL), 1, "causal"),
    "view for permute": (lambda: Apply(lambda x: x.reshape(BATCH, WIDTH, LENGTH).mT), 1, "causal"),
    "detached global mean": (lambda: Apply(lambda x: x - x.mean((0, 1)).detach()), 1, "causal"),
    "normalised over time": (lambda: over_time(nn.LayerNorm(LENGTH)), 1, "causal"),
    "training BatchNorm": (lambda: over_time(nn.BatchNorm1d(WIDTH)), 0, "independent"),
    "convolution across padding": (conv, 1, NO_PADDING),
    "circular FFT": (lambda: fft_convolution(LENGTH), 1, "causal"),
    "weak leak": (lambda: Apply(lambda x: x + 1e-3 * x.roll(-1, 1)), 1, "causal"),
    "leak behind a threshold": (lambda: Apply(lambda x: x + (x.roll(-1, 1) > 1.5)), 1, "causal"),
}
TWINS = {
    "attention": (lambda: attention(CAUSAL), 1, "causal"),
    "-1e9 mask": (lambda: attention(CAUSAL, -1e9), 1, "causal"),
    "fused attention": (lambda: Apply(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)), 1, "causal"),
    "fused encoder layer": (encoder_layer, 1, "causal"),
    "dropout": (lambda: nn.Sequential(attention(CAUSAL), nn.Dropout(0.5)), 1, "causal"),
    "FFT convolution": (lambda: fft_convolution(2 * LENGTH), 1, "causal"),
    "FFT with cancellation": (lambda: fft_convolution(2 * LENGTH, offset=100), 1, "causal"),
    "GRU": (lambda: Apply(lambda x, gru: gru(x)[0], nn.GRU(WIDTH, WIDTH, batch_first=True)), 1, "causal"),
    "experts": (lambda: Apply(routed, nn.Linear(WIDTH, 4), *(nn.Linear(WIDTH, WIDTH) for _ in range(4))), 1, "causal"),
    "evaluating BatchNorm": (lambda: over_time(nn.BatchNorm1d(WIDTH)).eval(), 0, "independent"),
    "masked padding": (lambda: nn.Sequential(Apply(lambda x: x * ~IS_PADDING[:, None]), conv()), 1, NO_PADDING),
}


def embed(build, seed, dtype=torch.float32, tokens=False):
    """The layer that `build` makes, as "2" between layers that treat each position alone."""
    torch.manual_seed(seed)
    first = nn.Embedding(50, WIDTH) if tokens else nn.Linear(WIDTH, WIDTH)
    model = nn.Sequential(first, nn.GELU(), build(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 5)).to(dtype)
    return model, torch.randint(50, (BATCH, LENGTH)) if tokens else torch.randn(BATCH, LENGTH, WIDTH, dtype=dtype)


@pytest.mark.parametrize("tokens", [False, True], ids=["floats", "tokens"])
@pytest.mark.parametrize("name", FAULTS)
def test_faults_are_caught_with_a_witness(name, tokens):
    build, dim, expect = FAULTS[name]
    for seed in range(5):
        model, x = embed(build, seed, tokens=tokens)
        r = probe(model, x, dim=dim, expect=expect)
        assert r.verdict == "violated" and r.first_module.split(".")[0] == "2"

        first, second = r.witness
        (position,) = (first != second).nonzero()[:, dim].unique()
        moved = (model(first) != model(second)).movedim(dim, 0).flatten(1).any(1)
        assert (moved & ~r.allowed[:, position]).any()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", TWINS)
def test_correct_twins_raise_no_alarm(name, dtype):
    build, dim, expect = TWINS[name]
    for seed in range(5):
        model, x = embed(build, seed, dtype, tokens=seed > 2)
        r = probe(model, x, dim=dim, expect=expect)
        assert (r.verdict, r.witness, r.first_module) == ("not_observed", None, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["off-by-one mask", "one wrong cell", "normalised over time"])
def test_faults_are_caught_in_other_precisions(name, dtype):
    for seed in range(5):
        assert probe(*embed(FAULTS[name][0], seed, dtype), dim=1, expect="causal").verdict == "violated"


def test_half_precision_inside_a_float32_model_is_allowed_for():
    model, x = embed(TWINS["FFT convolution"][0], 0)

    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float()

    assert probe(mixed, x.repeat(20, 1, 1), dim=1, expect="causal").verdict == "not_observed"


def test_the_matrix_is_the_mask():
    r = probe(*embed(FAULTS["one wrong cell"][0], 0), dim=1, expect="causal")
    assert torch.equal(r.matrix, ONE_WRONG_CELL)
    assert repr(r).startswith("violated: input 6 moves output 2 by") and repr(r).endswith("first seen in 2")


@pytest.mark.parametrize(
    "x",
    [
        torch.zeros(6),
        torch.full((6,), 1e-20),
        torch.arange(6.0) * 1e20,
        torch.tensor([1.0, 2, math.nan, 4, -math.inf, 6]),
        torch.arange(6.0).to(torch.complex64),
        torch.tensor([True, False] * 3),
        torch.tensor([0, 255] * 3, dtype=torch.uint8),
        torch.arange(6.0).expand(2, 6),
        torch.arange(6.0, requires_grad=True),
    ],
    ids=str,
)
def test_any_kind_of_input_gives_the_true_matrix(x):
    r = probe(lambda x: x.flip(-1), x, dim=-1, expect="independent")
    assert r.verdict == "violated" and torch.equal(r.matrix, torch.eye(6).flip(0).bool())


def test_a_leak_in_a_small_channel_is_not_hidden_by_a_large_one():
    r = probe(lambda x: torch.stack([1e9 * x, 1e-9 * x.flip(0)], 1), torch.randn(6), dim=0, expect="causal")
    assert r.verdict == "violated"


def test_inputs_outside_the_domain_raise_no_alarm():
    r = probe(lambda x: CAUSAL.float() @ x.log(), torch.rand(LENGTH, 4) + 0.1, dim=0, expect="causal")
    assert r.verdict == "not_observed" and torch.equal(r.matrix, CAUSAL)


def test_inputs_that_the_model_refuses_are_passed_over():
    r = probe(lambda p: torch.distributions.Bernoulli(p).entropy(), torch.rand(4, 3), dim=0, expect="independent")
    assert r.verdict == "not_observed" and torch.equal(r.matrix, r.allowed)


@pytest.mark.parametrize("fails", [lambda call, x: call == 6, lambda call, x: call >= 6, lambda call, x: x[0] != 0])
def test_any_other_error_reaches_the_caller(fails):
    calls = itertools.count()
    with pytest.raises(ZeroDivisionError):
        probe(lambda x: x * (1 / (not fails(next(calls), x))), torch.arange(5), dim=0, expect="causal")


def cancelling(seed, dtype=torch.float32, leak=0.0):
    """Each row's own sum, by way of large terms that hold every row and cancel."""
    torch.manual_seed(seed)
    weights = 1e3 * torch.randn(4, 30, dtype=dtype)

    def cancel(x):
        centre = x.mean(0)
        own = ((x - centre) @ weights + centre @ weights).sum(1) - (x @ weights).sum(1) + x.sum(1)
        return own + leak * x.sum(1).roll(1)

    return cancel, torch.randn(3, 4, dtype=dtype)


def verdicts(build, seeds):
    return {probe(*build(seed), dim=0, expect="independent").verdict for seed in range(seeds)}


@pytest.mark.parametrize("seeds", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_an_ill_conditioned_solve_raises_no_alarm(seeds):
    assert verdicts(cancelling, seeds) == {"not_observed"}


@pytest.mark.slow
def test_nor_does_one_that_cannot_be_widened():
    def in_numpy(seed):
        cancel, x = cancelling(seed)
        return lambda x: torch.from_numpy(unseen(cancel, x)), x

    def unseen(cancel, x):
        with torch._C.DisableTorchFunction():
            return cancel(x.float()).numpy()

    assert "violated" not in verdicts(lambda seed: cancelling(seed, torch.float64), 60) | verdicts(in_numpy, 30)


def test_a_leak_is_found_among_such_rounding():
    assert verdicts(lambda seed: cancelling(seed, leak=0.1), 20) == {"violated"}


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_slight_response_that_nothing_can_confirm_is_inconclusive():
    mix = nn.Linear(4, 4, bias=False)
    mix.weight.data = torch.eye(4) + 1e-4
    model = nn.Sequential(nn.Embedding(9, 1), nn.Flatten(0), mix)
    model[0].weight.data = torch.arange(9.0)[:, None]
    tokens = torch.tensor([0, 8, 3, 5])
    assert probe(model, tokens, dim=0, expect="independent").verdict == "violated"

    model[2] = torch.jit.script(mix)  # it refuses float64
    r = probe(model, tokens, dim=0, expect="independent")
    assert r.verdict == "inconclusive" and "could not be told from rounding" in r.reason


def test_a_faint_leak_in_half_precision_is_not_called_clean():
    x = torch.randn(LENGTH, 64, dtype=torch.bfloat16)
    r = probe(lambda x: 1 + x.tanh() / 4 + 0.02 * x.sum(0).sin() / 2, x, dim=0, expect="causal")
    assert r.verdict == "inconclusive" and "probe in float32" in r.reason


def test_a_model_that_differentiates_or_writes_to_its_weights():
    def slope(x, line):
        line.weight.data.mul_(0.9)
        return torch.autograd.grad(line(x).sin().sum(), x)[0]

    x = torch.randn(4, 3, requires_grad=True)
    assert probe(Apply(slope, nn.Linear(3, 3)), x, dim=0, expect="independent").verdict == "not_observed"


def test_the_layer_is_found_in_a_flattened_batch():
    inner = nn.Sequential(nn.Linear(WIDTH, LENGTH), nn.BatchNorm1d(LENGTH), nn.Linear(LENGTH, WIDTH))
    model, x = embed(lambda: Apply(lambda x, inner: inner(x.flatten(0, 1)).view_as(x), inner), 0)
    assert probe(model, x, dim=1, expect="causal").first_module == "2.parts.0.1"


def test_tokens_stay_in_their_range():
    seen = []
    probe(lambda x: seen.append(x) or x, torch.tensor([3, 9, 5]), dim=0, expect="causal")
    assert torch.stack(seen).min() == 3 and torch.stack(seen).max() == 9


def test_arguments_selection_and_another_axis():
    def pool(x, size, *, as_dict):
        return {"pooled": F.avg_pool1d(x.T, size)} if as_dict else None

    windows = torch.eye(3).repeat_interleave(2, 1).bool()
    options = {"out_dim": 1, "args": (2,), "kwargs": {"as_dict": True}, "select": lambda out: out["pooled"]}
    r = probe(pool, torch.randn(6, 4), dim=0, expect=windows.numpy(), **options)
    assert r.verdict == "not_observed" and torch.equal(r.matrix, windows)


def test_the_layer_is_found_through_a_closure_and_among_axes_of_one_length():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), over_time(nn.Linear(4, 4)), nn.ReLU(inplace=True))
    x, head = torch.randn(4, 4, 4), nn.Tanh()
    assert probe(lambda x: model(x), x, dim=1, expect="causal").first_module == "2.parts.0"
    assert probe(lambda x: head(model(x)), x, dim=1, expect="causal").first_module == "Sequential.2.parts.0"
    assert probe(Apply(lambda x, tanh: tanh(x).flip(1), head), x, dim=1, expect="causal").first_module is None


def test_a_strictly_causal_mask_does_not_blame_the_first_layer():
    model, x = embed(lambda: Apply(lambda x: x.roll(-1, 1)), 0)
    assert probe(model, x, dim=1, expect=CAUSAL.tril(-1)).first_module == "2"


def test_zero_weights_hide_a_leak_until_they_are_randomised():
    model, x = Apply(lambda x, branch: x + branch(x), conv()), torch.randn(BATCH, LENGTH, WIDTH)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert probe(model, x, dim=1, expect="causal").verdict == "not_observed"

    r = probe(model.requires_grad_(False), x, dim=1, expect="causal", randomize=True)
    before, after = r.replay()
    assert r.verdict == "violated" and (before != after).any(2).any(0).sum() > 1
    assert not any(parameter.any() for parameter in model.parameters())


def test_randomising_keeps_a_frozen_mask():
    layer = nn.Linear(LENGTH, LENGTH)
    layer.mask = nn.Parameter(CAUSAL.float(), requires_grad=False)
    model = Apply(lambda x, layer: (layer.weight * layer.mask) @ x, layer)
    assert probe(model, torch.randn(LENGTH), dim=0, expect="causal", randomize=True).verdict == "not_observed"


def test_what_cannot_be_judged_is_inconclusive():
    calls, later_calls, x = itertools.count(), itertools.count(), torch.randn(5)
    cases = [
        ("disagree", lambda x: x + next(calls), x),
        ("disagree", lambda x: x + (next(later_calls) > 6), x),
        ("no output responds", torch.zeros_like, x),
        ("no other value for input 0", lambda x: x.flip(0), torch.ones(5, dtype=torch.int64)),
        ("no other value for input 0", lambda y: y[y == x], x),
    ]
    for reason, fn, given in cases:
        r = probe(fn, given, dim=0, expect="causal")
        assert r.verdict == "inconclusive" and reason in r.reason
        with pytest.raises(ValueError, match="no witness"):
            r.replay()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dim": 2}, ValueError, r"dim=2 is out of range for an input of shape \(3, 4\)"),
        ({"dim": "time"}, TypeError, "dim must be an integer"),
        ({"out_dim": -3}, ValueError, "out_dim=-3 is out of range for an output"),
        ({"out_dim": 1}, ValueError, "the input has 3 and the output 4"),
        ({"expect": "casual"}, ValueError, "not 'casual'"),
        ({"expect": None}, TypeError, "not NoneType"),
        ({"expect": torch.zeros(3, 3)}, TypeError, "not torch.float32"),
        ({"expect": [[True] * 4] * 3}, ValueError, r"shape \(3, 4\), but \[output, input\] is \(3, 3\)"),
        ({"select": lambda out: [out]}, TypeError, "select returned list"),
        ({"args": torch.ones(2)}, TypeError, "args must be a tuple"),
        ({"randomize": True}, ValueError, "uses no module"),
        ({"fn": lambda x: {"x": x}}, TypeError, "fn returned dict, not a tensor; pass select"),
        ({"fn": "model"}, TypeError, "needs a module or a function"),
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(3, 0)}, ValueError, "nothing to probe"),
    ],
)
def test_bad_arguments(change, error, message):
    options = {"fn": torch.sin, "x": torch.randn(3, 4), "dim": 0, "expect": "causal"} | change
    with pytest.raises(error, match=message):
        probe(options.pop("fn"), options.pop("x"), **options)


def test_progress_shows_only_on_a_long_run(capsys, monkeypatch):
    probe(torch.sin, torch.randn(3), dim=0, expect="causal")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(reports.time, "monotonic", itertools.count(step=1.5).__next__)
    probe(torch.sin, torch.randn(3), dim=0, expect="causal")
    assert capsys.readouterr().err == "\rprobe: 2/3 positions\rprobe: 3/3 positions\n"


def test_plot_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="plot needs matplotlib"):
        probe(torch.sin, torch.randn(3), dim=0, expect="causal").plot()


def test_labelled_data_records_no_escape():
    x, scale = track_provenance(torch.randn(4), "x"), track_provenance(torch.tensor(2.0), "scale")
    with tracking(on_escape="raise"):
        r = probe(lambda x: scale * x.flip(0), x, dim=0, expect="causal")
    assert r.verdict == "violated" and not get_provenance(r.matrix)


@pytest.mark.accelerator
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA's convolution")
def test_on_a_gpu():
    model = nn.Sequential(nn.Dropout(0.5), conv()).cuda()
    state = torch.cuda.get_rng_state()
    r = probe(model, torch.randn(BATCH, LENGTH, WIDTH).cuda(), dim=1, expect="causal")
    assert r.first_module == "1.parts.0" and r.witness[1].is_cuda
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_too_many_positions_are_refused_at_once():
    with pytest.raises(ValueError, match="limit of 1,073,741,824 pairs"):
        probe(torch.sin, torch.randn(48_000), dim=0, expect="causal")


@pytest.mark.accelerator
@pytest.mark.parametrize("dim", [0, 1])
def test_an_accelerator_is_given_only_safe_values(device, dim):
    seen, sizes = [], torch.tensor([2, 5, 90])
    table = (torch.rand(6, 3) * sizes).long()
    table[0] = sizes - 1
    for x, highest in ((table, sizes - 1), (table[:1], sizes - 1), (table.float(), sizes - 1), (torch.rand(6, 3), 1)):
        seen.clear()
        r = probe(lambda x: seen.append(x.cpu()) or x.flip(dim), x.to(device), dim=dim, expect="independent")
        assert r.verdict == ("violated" if x.shape[dim] > 1 else "inconclusive")
        assert torch.stack(seen).min() >= 0 and (torch.stack(seen) <= highest).all()


@pytest.mark.accelerator
def test_any_accelerators_generator_is_put_back(device):
    module = torch.get_device_module(device)
    generator, state = module.default_generators[0], module.get_rng_state()

    def noisy(x):
        return x * torch.rand(4, generator=generator, device=generator.device).to(device)

    assert probe(noisy, torch.randn(4).to(device), dim=0, expect="independent").verdict == "not_observed"
    assert module.get_rng_state().equal(state)


def test_a_probe_that_forbids_nothing_is_no_all_clear():
    norm, x = nn.BatchNorm1d(4), torch.randn(2, 4, 6)
    assert probe(norm, x, dim=0, expect="independent").verdict == "violated"
    for given, expect in [(x[:1], "independent"), (x[:1], "causal"), (x, torch.ones(2, 2, dtype=torch.bool))]:
        r = probe(norm, given, dim=0, expect=expect)
        assert r.verdict == "inconclusive" and "forbids no pair" in r.reason and r.matrix.all()
    no_padding = torch.ones(2, 4, dtype=torch.bool)
    assert probe(torch.tanh, x, dim=1, expect="padding", mask=no_padding).verdict == "not_observed"
