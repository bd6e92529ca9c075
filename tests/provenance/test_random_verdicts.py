"""Random programs run twice, with other test data. If the weights differ, the verdict must not be "clean"."""

import copy
import io
import itertools
import pickle
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tensorkit import load_provenance, opaque, save_provenance, track_provenance, tracking

PROGRAMS = 600


def new_model():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def fit(model, x, rate=0.05, **options):
    model.train().zero_grad()
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=rate, **options).step()


def save_as_arrays(model):
    return {name: value.clone().numpy() for name, value in model.state_dict().items()}


class Run:
    def __init__(self, seed, shift, folder):
        torch.manual_seed(seed)
        self.choose, self.folder, self.score = random.Random(seed).choice, folder, 0.5
        self.model, self.plain = new_model(), torch.randn(4, 2)
        self.train, self.test = track_provenance(torch.randn(4, 2), "train"), torch.randn(4, 2) * (1 + shift) + shift
        self.test = track_provenance(self.test, "test")
        self.array = self.model[2].bias.detach().numpy() if seed % 10 == 0 else np.zeros(1, "float32")

    def scored(self):
        with torch.no_grad():
            return self.model.eval()(self.test).square().mean()

    def training(self):
        fit(self.model, self.choose([self.train, self.train, self.plain]))

    def evaluation(self):
        self.scored()

    def reading(self):
        read = self.choose([float, torch.Tensor.item, torch.Tensor.tolist, np.asarray, lambda x: f"{x:.6f}"])
        score = float(read(self.scored()))
        self.score = score / (1 + score)

    def leaking(self):
        self.choose([lambda: fit(self.model, self.test), lambda: self.model.train()(self.test)])()

    def exposing(self):
        self.array = self.model[2].bias.detach().numpy()

    def writing_back(self):
        last, score = self.model[2], self.score
        unheard = self.choose([torch.Tensor([score]), torch.from_numpy(np.float32([score])), torch.tensor([score])])
        routes = [
            lambda: last.bias.data.add_(score),
            lambda: last.bias.detach().fill_(score),
            lambda: nn.init.constant_(last.weight, score),
            lambda: setattr(last.bias, "data", unheard),
            lambda: setattr(last, "bias", nn.Parameter(unheard)),
            lambda: last._parameters.update(bias=nn.Parameter(unheard)),
            lambda: last.register_buffer("extra", unheard),
            lambda: setattr(self.model[1], "running_var", unheard.expand(3).clone()),
            lambda: last.load_state_dict({"bias": unheard}, strict=False),
            lambda: last.load_state_dict({"bias": unheard}, strict=False, assign=True),
            lambda: torch._foreach_add_([last.bias.data], score),
            lambda: torch.add(unheard, 1, out=last.bias.data),
            lambda: nn.utils.vector_to_parameters(torch.full((4,), score), last.parameters()),
            lambda: self.array.fill(score),
            lambda: fit(self.model, self.train, score / 10),
            lambda: fit(self.model, self.plain, score / 10, fused=True),
            lambda: self.model.train()(self.plain * score),
            lambda: [opaque(fit, writes=self.model)(self.model, self.plain, score / 10) for _ in range(2)],
            lambda: opaque(lambda: last.bias.data.add_(score), writes=last)(),
        ]
        self.choose(routes)()

    def by_safetensors(self):
        state = safetensors.torch.load(safetensors.torch.save(self.model.state_dict()))
        self.model = self.choose([self.model, new_model()])
        self.model.load_state_dict(state, strict=False)

    def by_arrays(self):
        state = {name: torch.tensor(value) for name, value in save_as_arrays(self.model).items()}
        self.model.load_state_dict(state)

    def by_torch(self):
        torch.save(self.model, file := io.BytesIO())
        self.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def by_file(self):
        save_provenance(self.model, self.folder)
        self.by_safetensors()
        load_provenance(self.model, self.folder, strict=False)

    def copying(self):
        self.model = self.choose([copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])(self.model)

    def averaging(self):
        average = AveragedModel(new_model())
        if hasattr(self.model[2], "extra"):
            average.module[2].register_buffer("extra", torch.zeros(1))
        for _ in range(2):
            average.update_parameters(self.model)
        self.model = average.module

    def actions(self):
        usual = [self.training] * 4 + [
            self.evaluation,
            self.reading,
            self.reading,
            self.writing_back,
            self.writing_back,
        ]
        rare = [self.by_safetensors, self.by_arrays, self.by_torch, self.by_file, self.copying, self.averaging]
        return [
            self.choose([*usual, self.choose(rare), self.choose([*rare, self.leaking, self.exposing])])
            for _ in range(5)
        ]


def run(seed, shift, folder):
    program = Run(seed, shift, folder)
    with tracking(allow=["safetensors.*", "*.save_as_arrays"]) as t:
        for action in (*program.actions(), program.evaluation):
            action()
    verdicts = [t.check(program.model, "test", chosen=chosen).verdict for chosen in (True, False)]
    return [value.tolist() for value in program.model.state_dict().values()], verdicts


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("programs", [PROGRAMS // 4, PROGRAMS])
def test_weights_that_move_with_the_data_are_never_clean(programs, tmp_path):
    honest, dependent = [], []
    for seed in range(programs):
        (first, verdicts), (second, others) = (run(seed, shift, tmp_path) for shift in (0, 1))
        (honest if first == second else dependent).append(verdicts)
        assert first == second or "clean" not in itertools.chain(verdicts, others), seed
    shares = [sum(verdicts[position] == "clean" for verdicts in honest) / len(honest) for position in (0, 1)]
    print(
        f"{len(dependent)} dependent, {len(honest)} honest; clean: {shares[0]:.0%}, {shares[1]:.0%} with chosen=False"
    )
    assert len(dependent) > programs / 10 and shares[1] > max(shares[0], 0.4)
