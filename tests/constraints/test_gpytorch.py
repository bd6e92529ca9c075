"""GPyTorch and BoTorch take these constraints in place of their own."""

import gpytorch
import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

import tensorkit

pytestmark = pytest.mark.filterwarnings("ignore:Data .* is not")
X = torch.linspace(0, 1, 30, dtype=torch.float64)[:, None]
Y = (6 * X).sin() + 0.2 * torch.randn(30, 1, generator=torch.Generator().manual_seed(0))


def parts(library, **options):
    kernel = RBFKernel(lengthscale_constraint=library.Interval(0.05, 2.0, initial_value=0.5, **options))
    kernel = ScaleKernel(kernel, outputscale_constraint=library.Positive())
    return kernel, GaussianLikelihood(noise_constraint=library.GreaterThan(1e-4, initial_value=0.1, **options))


class GP(gpytorch.models.ExactGP):
    def __init__(self, library):
        kernel, likelihood = parts(library)
        super().__init__(X, Y[:, 0], likelihood)
        self.covar_module = kernel
        self.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.covar_module(x))


def hyperparameters(model):
    return model.covar_module.base_kernel.lengthscale, model.covar_module.outputscale, model.likelihood.noise


def fitted(library):
    model = GP(library)
    mll, optimiser = ExactMarginalLogLikelihood(model.likelihood, model), torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(40):
        optimiser.zero_grad()
        (-mll(model(X), Y[:, 0])).backward()
        optimiser.step()
    return model


def test_an_exact_gp_reaches_the_same_fit_and_checkpoints_load_both_ways():
    ours, theirs = fitted(tensorkit), fitted(gpytorch.constraints)
    assert_close(hyperparameters(ours), hyperparameters(theirs), rtol=1e-5, atol=0)
    for source, library in ((ours, gpytorch.constraints), (theirs, tensorkit)):
        target = GP(library)
        target.load_state_dict(source.state_dict())
        assert_close(hyperparameters(target), hyperparameters(source), rtol=1e-7, atol=0)
    assert "covar_module.base_kernel.lengthscale" in [row.name for row in tensorkit.bounds_report(ours)]


@pytest.mark.parametrize("options", [{}, {"transform": None}])
def test_botorch_reaches_the_same_fit(options):
    fits = []
    for library in (tensorkit, gpytorch.constraints):
        kernel, likelihood = parts(library, **options)
        model = SingleTaskGP(X, Y, covar_module=kernel, likelihood=likelihood)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        fits.append(hyperparameters(model))
    assert_close(*fits, rtol=1e-3, atol=0)


def test_intersecting_with_one_of_theirs():
    assert repr(tensorkit.Interval(0, 2).intersect(gpytorch.constraints.GreaterThan(1))) == "Interval(1, 2)"
