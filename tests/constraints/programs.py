"""Random programs that use only what release 0.1 had. `test_releases.py` runs this under each release."""

import copy
import json
import pickle
import random
import warnings

import torch
from torch import nn

from tensorkit import GreaterThan, Interval, cached, constrain, unconstrain


def train(model, x, **options):
    optimiser = torch.optim.Adam(model.parameters(), lr=x / 10, **options)
    optimiser.zero_grad()
    model(torch.ones(2)).sum().backward()
    optimiser.step()


def arithmetic(model, x):
    value = model.bias
    value += x
    return value


def augmented_assignment(model, x):
    model.bias *= x


def reconstrain(model, x):
    constrain(unconstrain(model, "bias"), "bias", Interval(0, 20 + x))


def held_handle(model, x):
    handle = model.bias.data
    train(model, x, fused=True)
    handle[0] = x


def saturated_assignment(model, x):
    model.raw_bias.data.fill_(-200)
    model.bias = model.raw_bias_constraint.lower_bound.item()
    seen = model.raw_bias.detach().clone()
    model.bias = x
    return seen > -100


def load_other(model, x):
    other = constrain(nn.Linear(2, 2), "bias", Interval(0, 3, initial_value=x))
    model.load_state_dict(other.state_dict())


def interpolate(model, x):
    state = model.state_dict()
    model.load_state_dict({key: value + x * (value - value) for key, value in state.items()})


ACTS = {
    "train": train,
    "assign": lambda model, x: setattr(model, "bias", x),
    "assign outside": lambda model, x: setattr(model, "bias", -x),
    "augmented assignment": augmented_assignment,
    "read twice": cached()(lambda model, x: model.bias * x + model.bias),
    "copy": lambda model, x: copy.deepcopy(model).double().bias,
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)).bias,
    "reconstrain": reconstrain,
    "load other bounds": load_other,
    "load plain": lambda model, x: model.load_state_dict({"weight": torch.ones(2, 2), "bias": torch.full((2,), x)}),
    "edit a clone": lambda model, x: model.bias.clone().mul_(x),
    "arithmetic": arithmetic,
    "relu in place": lambda model, x: nn.Threshold(5, x, inplace=True)(model.bias),
    "edit under no_grad": torch.no_grad()(lambda model, x: model.bias.mul_(x)),
    "edit of detach": lambda model, x: model.bias.detach().mul_(x),
    "init": lambda model, x: nn.init.constant_(model.bias, x),
    "index": lambda model, x: model.bias.__setitem__(0, x),
    "function's view": lambda model, x: torch.narrow(model.bias, 0, 0, 1).data.fill_(x),
    "held handle": held_handle,
    "saturated assignment": saturated_assignment,
    "updated state dict": lambda model, x: model.load_state_dict(model.state_dict() | {"bias": torch.full((2,), x)}),
    "interpolated state dict": interpolate,
}


def run(seed):
    """Each act with what it gave and the bias after it. Most programs draw from a few acts, so that they get far."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = constrain(
        nn.Linear(2, 2), "bias", rng.choice([Interval(0, 9, initial_value=1), GreaterThan(0.0, initial_value=1)])
    )
    for name in rng.choices([*list(ACTS)[:11], *rng.sample(list(ACTS)[11:], 2)], k=12):
        try:
            result = ACTS[name](model, rng.uniform(0.6, 1.4))
            given = result.detach().double().tolist() if isinstance(result, torch.Tensor) else []
        except (ValueError, RuntimeError):
            given = [-1e9]
        yield name, [*given, *model.bias.tolist()]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps([list(run(seed)) for seed in range(300)]))
