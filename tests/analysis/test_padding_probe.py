"""Padding must not matter: neither what it holds nor how much there is."""

import pytest
import torch
from torch import nn

from tensorkit import probe

MASK = torch.arange(6) < torch.tensor([[6], [4], [2]])


class Classifier(nn.Module):
    def __init__(self, pool, attends_to_padding=False, width=8):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, width), nn.Linear(width, width)
        self.encoder = nn.TransformerEncoderLayer(width, 2, 16, batch_first=True)
        self.pool, self.attends_to_padding = pool, attends_to_padding

    def forward(self, tokens, mask):
        hidden = self.encoder(self.embedding(tokens), src_key_padding_mask=None if self.attends_to_padding else ~mask)
        return self.head(self.pool(hidden, mask[..., None]))


class PlainMean(nn.Module):
    def forward(self, hidden, mask):
        return hidden.mean(1)


def masked_mean(hidden, mask):
    return (hidden * mask).sum(1) / mask.sum(1)


CASES = {
    "masked mean": (lambda: (masked_mean,), "not_observed", None),
    "every position": (lambda: (lambda hidden, mask: hidden,), "not_observed", None),
    "masked maximum": (lambda: (lambda h, mask: h.masked_fill(~mask, -torch.inf).amax(1),), "not_observed", None),
    "plain mean": (lambda: (lambda hidden, mask: hidden.mean(1),), "violated", None),
    "plain mean in a module": (lambda: (PlainMean(),), "violated", "pool"),
    "the full length as divisor": (lambda: (lambda hidden, mask: (hidden * mask).mean(1),), "violated", None),
    "unmasked attention": (lambda: (masked_mean, True), "violated", "encoder.self_attn"),
}


@pytest.mark.parametrize("width", [8, 6], ids=["wide", "as wide as long"])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("case", CASES)
def test_the_verdict_and_the_layer(case, side, width):
    arguments, verdict, layer = CASES[case]
    for seed in range(3):
        torch.manual_seed(seed)
        model, mask = Classifier(*arguments(), width=width).eval(), MASK if side == "right" else MASK.flip(1)
        r = probe(model, torch.randint(1, 20, (3, 6)) * mask, dim=1, expect="padding", mask=mask, args=(mask,))
        assert (r.verdict, r.first_module) == (verdict, layer), r
        if verdict == "violated":
            before, after = r.replay()
            assert not torch.allclose(before, after)


@pytest.mark.parametrize("width", [8, 6])
@pytest.mark.parametrize("as_row", [False, True])
def test_a_matrix_for_a_pooled_output_blames_no_innocent_layer(width, as_row):
    mask = MASK[1:2]
    for pool, layer in ((lambda hidden, mask: hidden.mean(1), None), (PlainMean(), "pool")):
        model, tokens = Classifier(pool, width=width).eval(), torch.arange(6)[None]
        allowed = mask if as_row else mask.expand(width, 6)
        r = probe(model, tokens, dim=1, out_dim=0 if as_row else 1, expect=allowed, args=(mask,))
        assert (r.verdict, r.first_module) == ("violated", layer)


def test_a_layer_after_the_leak_is_innocent():
    head = nn.Tanh()
    assert probe(lambda x: head(x.flip(0)), torch.randn(5), dim=0, expect="causal").first_module is None


@pytest.mark.parametrize("layout", ["channels first", "time first", "one mask for all"])
def test_other_layouts(layout):
    x, dim, mask, spread = {
        "channels first": (torch.randn(3, 4, 6), 2, MASK, lambda mask: mask[:, None]),
        "time first": (torch.randn(6, 3, 4), 0, MASK, lambda mask: mask.T[..., None]),
        "one mask for all": (torch.randn(3, 6), 1, MASK[1], lambda mask: mask),
    }[layout]
    options = {"dim": dim, "expect": "padding", "mask": mask, "kwargs": {"mask": mask}}
    assert probe(lambda x, mask: (x * spread(mask)).cumsum(dim), x, **options).verdict == "not_observed"
    assert probe(lambda x, mask: x.roll(-1, dim), x, **options).verdict == "violated"


def test_a_batch_with_no_padding_gets_some():
    mask, x = torch.ones(2, 5, dtype=torch.bool), torch.randn(2, 5, 1)
    options = {"dim": 1, "expect": "padding", "mask": mask, "args": (mask,)}
    assert probe(lambda x, mask: masked_mean(x, mask[..., None]), x, **options).verdict == "not_observed"
    assert probe(lambda x, mask: x.mean(1), x, **options).verdict == "violated"
    assert probe(lambda x, mask: x.sum(1), x, **options).verdict == "violated"


def test_what_cannot_be_varied_or_repeated_is_inconclusive():
    tokens, options = torch.randint(20, (3, 6)), {"dim": 1, "expect": "padding", "mask": MASK}
    model = Classifier(masked_mean)
    assert "eval()" in probe(model.train(), tokens, args=(MASK,), **options).reason
    r = probe(lambda tokens: model.eval()(tokens, MASK), tokens, **options)
    assert r.verdict == "inconclusive" and "was not varied" in r.reason


def test_a_hugging_face_encoder():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    mask = MASK.long()
    options = {"dim": 1, "expect": "padding", "mask": mask, "kwargs": {"attention_mask": mask}}
    selections = {
        lambda out: out.last_hidden_state: "not_observed",
        lambda out: out.pooler_output: "not_observed",
        lambda out: out.last_hidden_state.mean(1): "violated",
    }
    for select, verdict in selections.items():
        r = probe(model, torch.randint(1, 20, (3, 6)) * mask, select=select, **options)
        assert (r.verdict, r.first_module) == (verdict, None)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({}, TypeError, "needs mask="),
        ({"mask": MASK[:, :5]}, ValueError, "does not fit"),
        ({"mask": MASK * -1e9}, ValueError, "only true and false"),
        ({"mask": MASK, "expect": "causal"}, ValueError, "is for expect='padding'"),
        ({"mask": MASK, "select": lambda out: out[:, None, ::2] * out[..., None]}, ValueError, "neither the input's 6"),
    ],
)
def test_bad_arguments(options, error, text):
    with pytest.raises(error, match=text):
        probe(torch.sin, torch.randn(3, 6), **{"dim": 1, "expect": "padding", **options})


def test_a_maximum_over_zeroed_padding_and_a_loss():
    x = torch.tensor([[1.0, 2, 3, 4], [-1, -2, 0, 0]])
    options = {"dim": 1, "expect": "padding", "mask": (mask := x != 0), "args": (mask,)}
    r = probe(lambda x, mask: (x * mask).amax(1), x, **options)
    assert r.verdict == "violated" and [output[0].item() for output in r.replay()] == [0, -1]
    assert probe(lambda x, mask: x[mask].mean(), x, **options).verdict == "not_observed"


@pytest.mark.parametrize("stride", [2, 3, 16])
@pytest.mark.parametrize("norm", [nn.Identity, lambda: nn.GroupNorm(1, 3)])
def test_a_model_that_downsamples(stride, norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 3, stride, stride), norm(), nn.Tanh())
    mask = torch.arange(4 * stride) < torch.tensor([[4 * stride], [2 * stride + 1], [1]])
    r = probe(model, torch.randn(3, 1, 4 * stride), dim=2, expect="padding", mask=mask)
    assert (r.verdict, r.first_module) == (("not_observed", None) if norm is nn.Identity else ("violated", "1"))


def test_a_model_that_upsamples():
    x = torch.randn(3, 6)
    assert probe(lambda x: x.repeat_interleave(2, 1), x, dim=1, expect="padding", mask=MASK).ok
    assert probe(lambda x: x.repeat(1, 2), x, dim=1, expect="padding", mask=MASK).verdict == "violated"


@pytest.mark.parametrize(("norm", "verdict"), [("layer", "not_observed"), ("group", "violated")])
def test_wav2vec2(norm, verdict):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=(4, 4),
        conv_stride=(3, 2),
        conv_kernel=(4, 2),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm=norm,
        do_stable_layer_norm=norm == "layer",
    )
    model, mask = transformers.Wav2Vec2Model(config).eval(), (torch.arange(40) < torch.tensor([[40], [27]])).long()
    options = {"mask": mask, "kwargs": {"attention_mask": mask}, "select": lambda out: out[0]}
    assert probe(model, torch.randn(2, 40), dim=1, expect="padding", **options).verdict == verdict
