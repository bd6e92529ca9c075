"""Pyro's algorithms under `patch_pyro`: the same answers on ordinary models, and right ones where Pyro's are not."""

import contextlib

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceGraph_ELBO
from pyro.infer.inspect import get_dependencies, get_model_relations
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch.testing import assert_close

from tensorkit import ProvenanceTensor, get_provenance, patch_pyro, track_provenance


@pytest.fixture(autouse=True)
def _empty_store():
    pyro.clear_param_store()


def mixture():
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
    scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
    with pyro.plate("components", 2):
        locs = pyro.sample("locs", dist.Normal(0.0, 10.0))
    with pyro.plate("data", 3):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.Normal(locs[z], scale), obs=torch.tensor([0.0, 1.0, 5.0]))


def chain():
    a = pyro.sample("a", dist.Gamma(2.0, 1.0))
    b = pyro.sample("b", dist.Poisson(a))
    c = pyro.deterministic("c", a + b)
    pyro.sample("d", dist.MultivariateNormal(c.expand(2), torch.eye(2)), obs=torch.ones(2))
    pyro.factor("e", -b)


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.line = PyroModule[torch.nn.Linear](2, 1)
        self.line.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))

    def forward(self):
        self.noise = PyroParam(torch.tensor(1.0), constraint=dist.constraints.positive)
        pyro.sample("y", dist.Normal(self.line(torch.ones(2))[0], self.noise), obs=torch.tensor(0.0))


def analysed(make_model):
    pyro.clear_param_store()
    relations = get_model_relations(make_model())
    for key in ("sample_sample", "sample_param"):
        relations[key] = {name: sorted(parents) for name, parents in relations[key].items()}
    pyro.clear_param_store()
    picture = pyro.render_model(make_model(), render_params=True, render_distributions=True)
    pyro.clear_param_store()
    return get_dependencies(make_model()), relations, sorted(picture.source.split())


@pytest.mark.parametrize("make_model", [lambda: mixture, lambda: chain, Regression])
def test_graphs_agree_with_pyro(make_model):
    with patch_pyro():
        ours = analysed(make_model)
    assert ours == analysed(make_model)


def gradient(model, patch, particles=1):
    def guide():
        pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.0))))

    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    with patch():
        TraceGraph_ELBO(particles, vectorize_particles=True, max_plate_nesting=0).loss_and_grads(model, guide)
    return pyro.param("logit").unconstrained().grad


def observed_through(step, data=None):
    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("x", dist.Normal(step(z), 1.0), obs=torch.tensor(2.0) if data is None else data)

    return model


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def through_buffer(z):
    buffer = torch.zeros(z.shape)
    buffer[...] = z
    return buffer


def through_out(z):
    out = torch.zeros(z.shape)
    torch.mul(z.detach(), 1, out=out)
    return out


def through_batch_norm(z):
    mean = torch.zeros(z.numel())
    torch.nn.functional.batch_norm(
        z.reshape(1, -1).repeat(2, 1), mean, torch.ones_like(mean), training=True, momentum=1
    )
    return mean.reshape(z.shape)


def through_multinomial(z):
    return dist.Multinomial(5, torch.stack([z, 1 - z], -1).clamp(min=1e-12)).sample()[..., 0] / 5


def test_the_elbo_gradient_agrees_with_pyro():
    model = observed_through(lambda z: z)
    assert_close(gradient(model, patch_pyro, 50), gradient(model, contextlib.nullcontext, 50))


@pytest.mark.parametrize("step", [through_buffer, through_out, through_batch_norm, Identity.apply, through_multinomial])
def test_right_where_pyro_loses_labels(step):
    model = observed_through(step)
    with patch_pyro():
        assert "z" in get_dependencies(model)["prior_dependencies"]["x"]
        assert "z -> x" in pyro.render_model(model).source
    # d(-ELBO)/d(logit) = -p(1 - p) * (log N(2 | 1) - log N(2 | 0)) = -0.25 * 1.5
    assert gradient(model, patch_pyro, 20_000).item() == pytest.approx(-0.375, abs=0.03)


def test_a_users_own_labels_pass_through_to_the_parameters():
    model = observed_through(lambda z: z, data=track_provenance(torch.tensor(2.0), "train"))
    assert get_provenance(gradient(model, patch_pyro, 2)) == {"train"}
    with patch_pyro():
        assert get_model_relations(model)["sample_sample"] == {"z": [], "x": ["z"]}


def test_the_patch_is_lenient_and_is_undone():
    module, array = pyro.ops.provenance, np.ones(2)
    original = module.ProvenanceTensor
    with pytest.raises(KeyError), patch_pyro():
        with patch_pyro():
            assert module.track_provenance([array], frozenset("a"))[0] is array
        assert module.ProvenanceTensor is ProvenanceTensor
        plain, labels = module.extract_provenance(track_provenance(torch.ones(1), "a"))
        assert type(plain) is torch.Tensor and labels == {"a"}
        raise KeyError
    assert module.ProvenanceTensor is original is pyro.infer.inspect.ProvenanceTensor
