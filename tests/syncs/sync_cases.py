"""Code that syncs, the remedy that it is given, and code that follows that remedy.

The labels are model-labelled, from torch's source. Every case is valid on CUDA. `DATA` and a case's `setup` run first,
and are not counted. Where both versions end in an expression, the two values must agree.
"""

from typing import NamedTuple

import torch

DATA = """
import copy, io, math
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Distribution, Normal
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

torch.manual_seed(0)
host, host_number = torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor(2.0)
x, s = torch.tensor([1.0, -2.0, 3.0, 4.0]).cuda(), torch.tensor(0.5).cuda()
index, mask = torch.arange(4).cuda(), torch.tensor([True, False, True, True]).cuda()
a, eye = (torch.eye(4) + 0.1).cuda(), torch.eye(4).cuda()
w, wa = host.cuda().requires_grad_(), (torch.eye(4) + 0.1).cuda().requires_grad_()


def gradient(y, of):
    return torch.autograd.grad(y.sum(), of)[0]
"""


class Case(NamedTuple):
    syncs: str
    remedy: str  # some of its words
    follows: str
    setup: str = ""
    left: int = 0  # the syncs that remain, where the remedy is to have fewer
    is_heard: bool = True  # whether torch's debug mode sees it; it does not see a wait in Thrust or cuSPARSE


QUANTISER = "scale, zero = x.abs() / 4, index.int() * 0"
FAKE_QUANTISED = "(a / scale[:, None]).round().clamp(-8, 7) * scale[:, None]"
FUSED = """
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize, MovingAveragePerChannelMinMaxObserver
per_tensor = FusedMovingAvgObsFakeQuantize().cuda()
per_channel = FusedMovingAvgObsFakeQuantize(MovingAveragePerChannelMinMaxObserver).cuda()
"""
ENCODER = """
layer, batch, padding = nn.TransformerEncoderLayer(4, 2, batch_first=True), a[None], (index == 3)[None]
def encoder(**options):
    return nn.TransformerEncoder(layer, 2, **options).cuda().eval().requires_grad_(False)
usual, unchecked, unpacked = encoder(), encoder(mask_check=False), encoder(enable_nested_tensor=False)
causal = nn.Transformer.generate_square_subsequent_mask(4).cuda()
"""
UNPACKED = "unpacked(batch, src_key_padding_mask=padding)[:, :3]"
GROUPS = """
left, right = torch.ones(32, 16).cuda(), torch.ones(2, 16, 16).cuda().mT
ends = torch.tensor([16, 32], dtype=torch.int32).cuda()
"""
VALUES = [
    Case("for v in x: print(v.item())", "every N steps", "print(sum(x).item())", left=1),
    Case("total = 0\nfor v in x: total += float(v)\ntotal", "every N steps", "float(sum(x))", left=1),
    Case("x / 2 if s.item() > 0 else x", "torch.where", "torch.where(s > 0, x / 2, x)"),
    Case("x * 0 if math.isnan(s.item()) else x", "torch.where", "torch.where(s.isnan(), 0, x)"),
    Case("x / 2 if s > 0 else x", "torch.where", "torch.where(s > 0, x / 2, x)"),
    Case("[row.tolist() for row in a]", "after the loop", "torch.stack(list(a)).tolist()", left=1),
    Case("for v in x: print(f'{v:.2f}')", "print after the loop", "print(f'{x.mean():.2f}')", left=1),
    Case("same = torch.equal(x, x + 1)", "(a == b).all()", "same = (x == x + 1).all()"),
    Case("same = torch.equal(a, a.T)", "(a == b).all()", "same = (a == a.T).all()"),
    Case("same = torch.allclose(x, x)", "isclose", "same = torch.isclose(x, x).all()"),
    Case("torch.tensor([s, s])", "torch.stack", "both = torch.stack([s, s])"),
    Case("x.masked_fill(mask, s)", "use torch.where", "torch.where(mask, s, x)"),
    Case("x.index_fill(0, index[:2], s)", "index_copy", "x.index_copy(0, index[:2], s.expand(2))"),
    Case("x.histc(3)", "min= and max=", "x.histc(3, min=-2, max=4)"),
    Case(
        "torch.linspace(s, x[3], 3, device='cuda')",
        "lerp",
        "torch.lerp(s, x[3], torch.linspace(0, 1, 3, device='cuda'))",
    ),
    Case("torch.stack([a.matrix_exp(), eye.matrix_exp()])", "batch", "torch.stack([a, eye]).matrix_exp()", left=1),
    Case("torch.searchsorted(x, x, sorter=x.argsort())", "no sorter", "torch.searchsorted(x.sort().values, x)"),
    Case(
        "torch.segment_reduce(x, 'sum', lengths=index[1::2])",
        "unsafe=True",
        "torch.segment_reduce(x, 'sum', lengths=index[1::2], unsafe=True)",
    ),
    Case(
        "torch._grouped_mm(left, right, ends)",
        "bfloat16",
        "torch._grouped_mm(left.bfloat16(), right.bfloat16(), ends).float()",
        GROUPS,
    ),
    Case("torch.fake_quantize_per_channel_affine(a, scale, zero, 0, -8, 7)", "write it out", FAKE_QUANTISED, QUANTISER),
    Case(
        "torch._fake_quantize_learnable_per_channel_affine(a, scale, zero.float(), 0, -8, 7)",
        "straight-through",
        FAKE_QUANTISED,
        QUANTISER,
    ),
    Case("per_channel(a)", "per tensor", "y = per_tensor(a)", FUSED),
    Case(
        "torch.quantize_per_tensor(x, s, index[0], torch.qint8).int_repr()",
        "Python numbers",
        "torch.quantize_per_tensor(x, 0.5, 0, torch.qint8).int_repr()",
    ),
    Case("usual(batch, src_key_padding_mask=padding)[:, :3]", "enable_nested_tensor=False", UNPACKED, ENCODER),
    Case("unchecked(batch, src_key_padding_mask=padding)[:, :3]", "mask_check=False is not", UNPACKED, ENCODER),
    Case(
        "many.mode().values",
        "index_add_",
        "index.new_zeros(4).index_add_(0, many, torch.ones_like(many)).argmax()",
        "many = torch.cat([index.repeat(2000), index[2:3]])",
    ),
]

SHAPES = [
    Case("mask.nonzero()", "nonzero_static", "torch.nonzero_static(mask, size=3)"),
    Case("x.masked_select(mask).sum()", "keep the shape", "torch.where(mask, x, 0).sum()"),
    Case("x[mask].sum()", "keep the shape", "torch.where(mask, x, 0).sum()"),
    Case("x[mask] = s; x", "torch.where", "torch.where(mask, s, x)"),
    Case("index.unique().sum()", "sort", "v = index.sort().values; v[0] + (v[1:] * (v[1:] != v[:-1])).sum()"),
    Case("torch.isin(index, index.repeat(9))", ".any(-1)", "(index[..., None] == index.repeat(9)).any(-1)"),
    Case("index.bincount()", "index_add_", "index.new_zeros(4).index_add_(0, index, torch.ones_like(index))"),
    Case("x.repeat_interleave(index)", "output_size=", "x.repeat_interleave(index, output_size=6)"),
    Case("F.one_hot(index)", "num_classes=", "F.one_hot(index, num_classes=4)"),
    Case(
        "F.cross_entropy(a, index, x.abs(), label_smoothing=0.1)",
        'reduction="sum"',
        "F.cross_entropy(a, index, x.abs(), label_smoothing=0.1, reduction='sum') / x.abs()[index].sum()",
    ),
]

MATRICES = """
pairs, ends = torch.stack([index, index.flip(0)]), torch.arange(5).cuda()
loose = torch.sparse_coo_tensor(pairs, x, (4, 4))
coo, dense = loose.coalesce(), loose.to_dense()
transposed = coo.t().coalesce()
csr, csc = coo.to_sparse_csr(), coo.to_sparse_csc()
batch = torch.stack([dense, dense]).to_sparse()
"""
COO = "torch.sparse_coo_tensor(pairs, x, (4, 4), check_invariants={}).to_dense()"
BY_ENTRIES = "gradient(torch.zeros_like(a).index_add(0, pairs[0], x[:, None] * wa.index_select(0, pairs[1])), wa)"
SPARSE = [
    case._replace(setup=MATRICES)
    for case in [
        Case("torch.sparse_coo_tensor(pairs, x).to_dense()", "pass size=", COO.format(None)),
        Case(COO.format(True), "check_invariants=False", COO.format(False)),
        Case(
            "torch.sparse_csr_tensor(ends, index, x) @ a",
            "largest index",
            "torch.sparse_csr_tensor(ends, index, x, size=(4, 4)) @ a",
        ),
        Case("dense.to_sparse() @ a", "before the loop", "coo @ a"),
        Case("a @ csr.to_sparse_csc()", "before the loop", "a @ csc"),
        Case("torch.sparse.mm(coo, coo).to_dense()", "one factor dense", "coo @ dense", is_heard=False),
        Case("csc @ a", "CSR on the left", "csr @ a"),
        Case("a @ csr", "CSC on the right", "a @ csc"),
        Case("torch.sparse.mm(loose, a)", "coalesce() once", "torch.sparse.mm(coo, a)", is_heard=False),
        Case("coo.t() @ a", "coalesce() once", "transposed @ a", is_heard=False),
        Case("coo.t().coalesce().to_dense()", "coalesce() once", "transposed.to_dense()", is_heard=False),
        Case("loose.relu().to_dense()", "coalesce() once", "coo.relu().to_dense()", is_heard=False),
        Case("batch.bmm(a.expand(2, 4, 4))", "one by one", "torch.stack([coo @ a, coo @ a])", is_heard=False),
        Case(
            "torch.sparse.softmax(coo, 1).to_dense()",
            "dense softmax",
            "dense.masked_fill(dense == 0, -math.inf).softmax(1)",
            is_heard=False,
        ),
        Case(
            "coo.indices().max().item(), csr.col_indices().max().item()", "every N steps", "top = coo.indices().max()"
        ),
        Case("coo[1].to_dense()", "dense tensor", "dense[1]"),
        Case("coo.permute(1, 0).to_dense()", "dense tensor", "dense.T"),
        Case("gradient(torch.sparse.mm(coo, wa), wa)", "transposes", BY_ENTRIES, is_heard=False),
        Case("gradient(csr @ wa, wa)", "transposes", BY_ENTRIES),
    ]
]

ERROR_CODES = [
    Case("torch.linalg.inv(a)", "inv_ex", "torch.linalg.inv_ex(a).inverse"),
    Case("torch.linalg.cholesky_ex(a, check_errors=True).L", "check_errors=False", "torch.linalg.cholesky_ex(a).L"),
    Case(
        "torch.cholesky_inverse(a.tril())",
        "solve_triangular",
        "root = torch.linalg.solve_triangular(a.tril(), eye, upper=False); root.T @ root",
    ),
    Case("torch.linalg.pinv(a)", "cholesky_ex", "torch.cholesky_solve(eye, torch.linalg.cholesky_ex(a).L)"),
    Case(
        "torch.stack([torch.linalg.eigvalsh(a), torch.linalg.eigvalsh(eye)])",
        "batch the calls",
        "torch.linalg.eigvalsh(torch.stack([a, eye]))",
        left=1,
    ),
    Case("y = torch.normal(x, x.abs())", "randn_like", "y = x + x.abs() * torch.randn_like(x)"),
]

SPEECH = """
scores = torch.randn(4, 1, 3).cuda().log_softmax(2).requires_grad_()
flat, padded = torch.tensor([1, 2], dtype=torch.int32), torch.tensor([[1, 2]])
padded_on_gpu, lengths = padded.cuda(), (torch.tensor([4]), torch.tensor([2]))
losses = [F.ctc_loss(scores, each, *lengths, reduction="sum") for each in (padded, padded_on_gpu)]
"""
CUDNN = "F.ctc_loss(scores, flat, [4], [2], reduction='sum')"
BAG = "F.embedding_bag(index[None], wa, sparse={}, padding_idx=0)"
BACKWARD = [
    Case("gradient(x.masked_scatter(mask, w), w).sum()", "torch.where", "gradient(torch.where(mask, w, x), w).sum()"),
    Case("gradient(y, w)", "torch.where", "gradient(torch.where(mask, w[0], x), w)", "y = x.masked_fill(mask, w[0])"),
    Case("gradient(w.prod(), w)", "sum the logs", "gradient(w.log().sum().exp(), w)"),
    Case("gradient(w.cumprod(0), w)", "sum the logs", "gradient(w.log().cumsum(0).exp(), w)"),
    Case(f"gradient({BAG.format(True)}, wa).to_dense()", "sparse=False", f"gradient({BAG.format(False)}, wa)"),
    Case("gradient(losses[0], scores)", "cuDNN take the forward", f"g = gradient({CUDNN}, scores)", SPEECH),
    Case("gradient(losses[1], scores)", "cuDNN take the forward", f"g = gradient({CUDNN}, scores)", SPEECH),
    Case("gradient(wa.trace(), wa)", "diagonal()", "gradient(wa.diagonal().sum(), wa)"),
    Case(
        "gradient(y, w)",
        "index_copy",
        "gradient(x.index_copy(0, index[:2], w[0].expand(2)), w)",
        "y = x.index_fill(0, index[:2], w[0])",
    ),
    Case("gradient(w**host_number, w)", "move that", "gradient(w**two, w)", "two = host_number.cuda()"),
]

COPIES = [
    Case("x[0] = 1.5; x", "fill_", "x[0].fill_(1.5); x"),
    Case("for i in range(4): host[i] = x[i]\nhost", "copy it all", "host.copy_(torch.stack(list(x)))", left=1),
    Case("for i in range(4): host[i].fill_(x[i])\nhost", "copy it all", "host.copy_(torch.stack(list(x)))", left=1),
    Case("x[index[:2]] = 1.5; x", "index_fill_", "x.index_fill_(0, index[:2], 1.5)"),
    Case("x[[0, 2]]", "use a slice", "x[0:3:2]"),
    Case("x[[0, 2]] = s; x", "indices on the device", "x[index[::2]] = s; x"),
    Case("x[torch.tensor([0, 2])]", "indices on the device", "x[index[::2]]"),
    Case("gradient(y, w)", "indices on the device", "gradient(w[index[::2]], w)", "y = w[torch.tensor([0, 2])]"),
    Case("torch.where(mask, x, torch.tensor(0.0))", "Python number", "torch.where(mask, x, 0.0)"),
    Case("x.where(mask, host_number)", "Python number", "x.where(mask, 2.0)"),
    Case(
        "F.affine_grid(a[None, :2, :3], [1, 1, 1, 4], align_corners=True)",
        "grid of points",
        "points @ a[:2, :3].T",
        "points = torch.stack([torch.linspace(-1, 1, 4), host * 0, host**0], 1)[None, None].cuda()",
    ),
    Case(
        "nested.to_padded_tensor(0.0)",
        "pad_sequence",
        "pad_sequence([a, a[:2]], batch_first=True)",
        "nested = torch.nested.nested_tensor([a, a[:2]])",
    ),
    Case("torch.unravel_index(index, (2, 2))", "// and %", "index // 2, index % 2"),
    Case("y = x.bernoulli_(host / 4)", "probabilities", "y = x.bernoulli_(a[0] / 4)"),
    Case("F.ctc_loss(scores, padded_on_gpu, *lengths, reduction='sum')", "cuDNN take it", CUDNN, SPEECH),
    Case("F.ctc_loss(scores, flat, [4], [2])", 'reduction="sum"', f"{CUDNN} / 2", SPEECH),
]

TRAINED = """
model = nn.Sequential(nn.Linear(4, 1)).cuda()
def trained(kind=torch.optim.Adam, **options):
    optimiser = kind(model.parameters(), **options)
    model(a).sum().backward()
    optimiser.step()
    return optimiser
"""
RESUMED = f"""{TRAINED}
torch.save(trained().state_dict(), file := io.BytesIO())
def resumed(device):
    optimiser = torch.optim.Adam(model.parameters())
    optimiser.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=device))
    return optimiser
on_gpu, on_host, offloaded = resumed("cuda"), resumed("cpu"), trained()
for state in offloaded.state.values():
    state.update({{key: value.cpu().cuda() for key, value in state.items()}})
"""
SCALED = f"""{TRAINED}
usual, fused, scaler = trained(), trained(fused=True), torch.amp.GradScaler()
scaler.scale(model(a).sum()).backward()
"""
INSIDE_TORCH = [
    Case("on_gpu.step()", 'map_location="cpu"', "on_host.step()", RESUMED),
    Case(
        "offloaded.step()", '"capturable"', "offloaded.param_groups[0]['capturable'] = True; offloaded.step()", RESUMED
    ),
    Case("scaler.step(usual)", "fused=True", "scaler.step(fused)", SCALED),
    Case("Normal(x, s).mean", "validate_args=False", "Normal(x, s, validate_args=False).mean"),
    Case(
        "Normal(x, s).log_prob(x)",
        "set_default_validate_args",
        "Distribution.set_default_validate_args(False); Normal(x, s).log_prob(x)",
    ),
    Case(
        "usual.step()",
        "capturable=True",
        "capturable.step()",
        f"{TRAINED}usual, capturable = (trained(lr=s, foreach=False, capturable=each) for each in (False, True))",
    ),
    Case(
        "average.update_parameters(model); average.module[0].bias",
        "lerp_",
        "average.module[0].bias.detach().lerp_(model[0].bias.detach(), 1.0)",
        f"{TRAINED}average = torch.optim.swa_utils.AveragedModel(model, device='cuda')",
    ),
    Case(
        "for loss in x: scheduler.step(loss)",
        "once an epoch",
        "scheduler.step(x.mean())",
        f"{TRAINED}scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(trained())",
        left=1,
    ),
    Case("unpacked(batch, causal)", "is_causal=", "unpacked(batch, causal, is_causal=True)", ENCODER),
    Case(
        "counting(a)",
        "momentum=None",
        "moving(a)",
        "counting, moving = (nn.BatchNorm1d(4, momentum=each).cuda() for each in (None, 0.1))",
    ),
    Case(
        "nn.utils.clip_grad_norm_(w, 1, error_if_nonfinite=True)",
        "error_if_nonfinite=False",
        "nn.utils.clip_grad_norm_(w, 1, error_if_nonfinite=False)",
        "w.sum().backward()",
    ),
    Case(
        "pack_padded_sequence(a, [4, 3, 2, 1], enforce_sorted=False).data",
        "enforce_sorted=True",
        "pack_padded_sequence(a, [4, 3, 2, 1], enforce_sorted=True).data",
    ),
    Case("torch.cov(a)", "formula", "centred = a - a.mean(1, keepdim=True); centred @ centred.T / 3"),
    Case("F.gaussian_nll_loss(x, -x, w)", "formula", "(w.log() + (2 * x) ** 2 / w).mean() / 2"),
    Case(
        "torch.stack([torch.istft(each, 4, window=window) for each in spectra])",
        "batch the calls",
        "torch.istft(spectra, 4, window=window)",
        "window = x.abs(); spectra = torch.stft(a, 4, window=window, return_complex=True)",
        left=1,
    ),
]
if torch.__version__ < "2.14":  # from then on it selects by no mask
    INSIDE_TORCH += [Case("torch.combinations(x)", "triu_indices", "x[torch.triu_indices(4, 4, 1, device='cuda').T]")]
TRAINED = "p, number = host.clone().requires_grad_(), host_number.clone().requires_grad_()\n"
CROSSINGS = [
    Case("g = gradient(y, p)", "keep what is trained", "g = gradient(w * 2, w)", TRAINED + "y = p.cuda() * 2"),
    Case("g = gradient(y, w)", "keep what is trained", "g = gradient(w * 2, w)", "y = w.cpu() * 2"),
    Case("g = gradient(y, p)", "keep what is trained", "g = gradient(w * 1, w)", TRAINED + "y = x.clone().copy_(p)"),
    Case("g = gradient(x * number, number)", "keep what is trained", "g = gradient(x * w[0], w)", TRAINED),
    Case(
        "with torch.autograd.graph.save_on_cpu(): y = w.exp()\ngradient(y, w)",
        "use checkpoint",
        "gradient(checkpoint(torch.exp, w, use_reentrant=False), w)",
        "from torch.utils.checkpoint import checkpoint",
    ),
    Case(
        "for _ in range(2): scaler.get_scale()",
        "every so many steps",
        "scale = scaler.get_scale()",
        "scaler = torch.amp.GradScaler(); scaler.scale(s)",
        left=1,
    ),
    Case("noise = torch.rand(4).cuda()", "device=", "noise = torch.rand(4, device='cuda')"),
    Case(
        "pack_padded_sequence(a[..., None], (4 - index).cpu()).data",
        "compute them there",
        "pack_padded_sequence(a[..., None], 4 - torch.arange(4)).data",
    ),
    Case("torch.cuda.synchronize()", "torch.cuda.Event", "torch.cuda.Event().record()", is_heard=False),
]
CASES = VALUES + SHAPES + SPARSE + ERROR_CODES + BACKWARD + COPIES + CROSSINGS + INSIDE_TORCH

# Code that is one step away from a rule, with its setup.
NO_SYNC = {
    "torch.equal(x, x), torch.equal(x, x[:]), torch.equal(x, x[:2]), torch.equal(x, a)": "",
    "x.nanmedian(), gradient(w.nanmedian(), w), gradient(w.max(), w), gradient(wa.logdet(), wa)": "",
    "host.to(int), x.to(float)": "",
    "gradient(y, w)": "y = w[[0, 2]]",
    "gradient(y, wa)": "y = wa[:, [0, 2]]",
    "gradient(z, w)": "z = x.clone(); z[[0, 2]] = w[:2]",
    "x * host_number, x.masked_fill(mask, host_number), x.fill_(host_number), x.fill_(s)": "",
    "torch.where(host > 2, host, host_number), gradient(w**2 + 2**w + w**s + w.clamp(0, 2), w)": "",
    "torch.segment_reduce(x, 'sum', offsets=index[::2])": "",
    "torch.fake_quantize_per_channel_affine(a, scale, zero.float(), 0, -8, 7)": QUANTISER,
    "torch.fake_quantize_per_tensor_affine(a, s, zero[0], -8, 7)": QUANTISER,
    "F.cross_entropy(a, index, x.abs()), F.cross_entropy(a, index, label_smoothing=0.1)": "",
    "F.cross_entropy(a, a.softmax(1), x.abs(), label_smoothing=0.1)": "",
    "F.affine_grid(a[None, :2, :3], [1, 1, 4, 4], align_corners=True)": "",
    "coo.to_sparse_csr(), csr.to_sparse_coo(), coo.t(), loose.to_dense(), coo * 2": MATRICES,
    "jagged.to_padded_tensor(0.0, (2, 4, 4))": "jagged = torch.nested.nested_tensor([a, a[:2]], layout=torch.jagged)",
    "gradient(F.embedding_bag(index[None], wa, sparse=True), wa)": "",
    "usual(batch), unchecked(batch), usual.train()(batch, src_key_padding_mask=padding)": ENCODER,
    "unchecked.requires_grad_()(batch, src_key_padding_mask=padding)": ENCODER,
    "torch.multinomial(a, 2), x.std(), F.rrelu(x, training=True), torch.randperm(4, device='cuda')": "",
}
