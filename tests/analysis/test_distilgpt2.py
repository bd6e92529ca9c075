"""Both questions on a real language model, from the Hugging Face hub."""

import pytest
import torch

from tensorkit import dependencies, probe

pytestmark = pytest.mark.slow


@pytest.fixture
def model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def probe_logits(model):
    tokens = torch.randint(model.config.vocab_size, (1, 32))
    return probe(model, tokens, dim=1, expect="causal", select=lambda output: output.logits)


def test_dependencies(model):
    d = dependencies(model, torch.randint(1000, (1, 32)))
    assert d.sources["logits"] >= {"input_ids", *dict(model.named_parameters())} and not d.unused
    assert d.to_dot().count("label=") < 20


def test_the_probe_finds_nothing(model):
    r = probe_logits(model)
    assert r.verdict == "not_observed" and torch.equal(r.matrix, r.allowed)


def test_the_probe_locates_a_planted_leak(model):
    mlp = model.transformer.h[3].mlp
    forward = mlp.forward
    mlp.forward = lambda hidden: forward(hidden + 0.01 * hidden.roll(-1, 1))
    r = probe_logits(model)
    assert r.verdict == "violated" and r.first_module == "transformer.h.3.mlp"
    assert torch.equal(r.matrix, torch.ones(32, 32).tril(1).bool())
