"""What CUDA refuses, and what it runs. The labels are model-labelled, from torch's source.

`x`, `a`, `index` and `mask` are on the GPU. `h`, `ha`, `hindex` and `hmask` are the same values on the host.
"""
# ruff: noqa: F401 - the cases name these imports

import copy
import io
import pickle

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

MIXED = RuntimeError, "same device"
REFUSED = {
    "x + h": (RuntimeError, "Expected all tensors to be on the same device"),
    "h * x": MIXED,
    "h.sum().add_(x.sum())": MIXED,
    "torch.add(x, x, out=torch.empty(0))": MIXED,
    "x + torch.ones(1)": MIXED,
    "x + torch.Tensor(4)": MIXED,
    "x + torch.from_numpy(np.ones(4))": MIXED,
    "x + torch.arange(index[3] + 1)": MIXED,
    "x + torch.tensor([x[0]] * 4)": MIXED,
    "x + x.cpu()": MIXED,
    "x + copy.deepcopy(h)": MIXED,
    "x + torch.zeros_like(x, device='cpu')": MIXED,
    "nn.Linear(4, 2).cuda()(ha)": MIXED,
    "nn.Linear(4, 2)(a)": MIXED,
    "nn.Conv1d(4, 2, 1).cuda()(ha)": (RuntimeError, "should be the same|same device"),
    "nn.Embedding(4, 2).cuda()(hindex)": MIXED,
    "nn.BatchNorm1d(4)(a)": MIXED,
    "nn.LSTM(4, 2).cuda()(a, (torch.zeros(1, 2), torch.zeros(1, 2)))": MIXED,
    "F.cross_entropy(a, hindex)": MIXED,
    "F.cross_entropy(a, index, weight=h)": MIXED,
    "torch.cat([x, h])": MIXED,
    "torch.stack([x[0], h[0]])": MIXED,
    "torch.where(hmask, x, x)": MIXED,
    "torch.equal(x, h)": MIXED,
    "torch.meshgrid(x, h, indexing='ij')": MIXED,
    "x.gather(0, hindex)": MIXED,
    "x.index_select(0, hindex)": MIXED,
    "h[index]": (RuntimeError, "indices should be either on cpu or on the same device"),
    "h[mask]": MIXED,
    "x[index] = h": (RuntimeError, "same device|expected device"),
    "x.masked_fill(hmask, 0)": (RuntimeError, "expected self and mask to be on the same device"),
    "torch.sparse.mm(ha.to_sparse(), a)": (RuntimeError, "same device|CUDA"),
    "torch._foreach_add_([x, h], [x, x])": MIXED,
    "MixesInBackward.apply(x.requires_grad_()).sum().backward()": MIXED,
    "GivesHostGradient.apply(x.requires_grad_() * 2).sum().backward()": (RuntimeError, "invalid gradient at index 0"),
    "(x.requires_grad_() * 2).backward(h)": (RuntimeError, "invalid gradient at index 0"),
    "x.requires_grad_().register_hook(lambda g: g * h); x.sum().backward()": MIXED,
    "x.grad = h": (RuntimeError, "assign a gradient with device type"),
    "with torch.inference_mode(): F.linear(a, ha)": MIXED,
    "torch.vmap(lambda row: row + h)(a)": MIXED,
    "x.numpy()": (TypeError, "can't convert cuda:0 device type tensor to numpy"),
    "np.asarray(x)": (TypeError, "can't convert cuda:0 device type tensor to numpy"),
    "np.mean([x[0], x[1]])": (TypeError, "to numpy"),
    "x.apply_(abs)": (TypeError, "only implemented on CPU tensors"),
    "x.pin_memory()": (RuntimeError, "only dense CPU tensors can be pinned"),
    "torch.ones(2, device='cuda', pin_memory=True)": (RuntimeError, "(?i)only dense CPU tensors can be pinned"),
    "list(DataLoader(a, pin_memory=True))": (RuntimeError, "can be pinned"),
    "list(DataLoader(a, num_workers=1, multiprocessing_context='fork'))": (RuntimeError, "initializ"),
    "torch.randn(2, device='cuda', generator=torch.Generator())": (RuntimeError, "Expected a 'cuda' device type"),
    "x.normal_(generator=torch.default_generator)": (RuntimeError, "Expected a 'cuda' device type"),
    "torch.randn(2, generator=torch.Generator('cuda'))": (RuntimeError, "Expected a 'cpu' device type"),
    "pack_padded_sequence(a[..., None], index.flip(0) + 1)": (RuntimeError, "should be a 1D CPU int64 tensor"),
    "x.tensor_split(index)": (RuntimeError, "to be on cpu"),
    "a.long() @ a.long()": (RuntimeError, "not implemented for 'Long'"),
    "torch.dot(index, index)": (RuntimeError, "not implemented for 'Long'"),
    "torch.histogram(x, 2)": (NotImplementedError, "from the 'CUDA' backend"),
    "torch.fft.rfft(x[:3].half())": (RuntimeError, "powers of two"),
    "torch.linalg.cholesky(a.half())": (RuntimeError, "Half"),
    "with torch.autocast('cuda'): F.binary_cross_entropy(x.sigmoid(), x * 0)": (RuntimeError, "unsafe to autocast"),
    "with sdpa_kernel(SDPBackend.FLASH_ATTENTION): attend(torch.float32)": (RuntimeError, "No available kernel"),
    "nn.LayerNorm(4).cuda()(a.half())": (RuntimeError, "expected scalar type Half but found Float"),
    "nn.GRU(4, 2).cuda().eval()(a)[0].sum().backward()": (RuntimeError, "only be called in training mode"),
    "scaled_step(nn.Linear(4, 4).to('cuda', torch.bfloat16), a.bfloat16())": (RuntimeError, "for 'BFloat16'"),
    "torch.set_rng_state(torch.get_rng_state().cuda())": (TypeError, "RNG state must be a torch.ByteTensor"),
    "h.to('cuda:7')": (RuntimeError, "invalid device ordinal"),
    "torch.ones(2, device=7)": (RuntimeError, "invalid device ordinal"),
    "torch.cuda.set_device(7)": (RuntimeError, "invalid device ordinal"),
}

# Each is an expression that must be true. What comes before it on the line is run first.
RUNS = [
    "(x * torch.tensor(2.0)).is_cuda and (torch.tensor(2.0) - x).is_cuda",
    "torch.where(mask, x, torch.tensor(0.0)).is_cuda and x.masked_fill(mask, h[0]).is_cuda",
    "x[hindex].is_cuda and x[hmask].is_cuda and x[[0, 1]].is_cuda and x[np.array([0])].is_cuda",
    "h[index[1]].is_cpu and h[: index[2]].is_cpu",
    "x[hindex] = 1.0; x[:2] = h[:2]; x[index] = h[0]; h[0] = x[0]; x.is_cuda and h.is_cpu",
    "x.copy_(h).is_cuda and h.copy_(x).is_cpu and h.fill_(x[0]).is_cpu",
    "h.view_as(x).is_cpu and x.expand_as(ha).is_cuda and h.type_as(x).is_cuda and x.to(h).is_cpu",
    "m = nn.BatchNorm1d(4).cuda(); m.load_state_dict(nn.BatchNorm1d(4).state_dict()); m(a).is_cuda",
    "F.ctc_loss(a[:, None].log_softmax(2), index[None, 1:2], torch.tensor([4]), torch.tensor([1])).is_cuda",
    "F.ctc_loss(a[:, None].log_softmax(2), hindex[None, 1:2], [4], [1]).is_cuda",
    "p = pack_padded_sequence(a[..., None], [4, 3, 2, 2]); p.data.is_cuda and p.batch_sizes.is_cpu",
    "p = pack_padded_sequence(a[..., None], hindex + 1, enforce_sorted=False);"
    " y, n = pad_packed_sequence(nn.GRU(1, 2).cuda()(p)[0]); y.sum().backward(); y.is_cuda and n.is_cpu",
    "x.tensor_split(hindex)[0].is_cuda and torch.sparse_coo_tensor(hindex[None], x, (4,)).indices is not None",
    "torch.sparse.mm(a.to_sparse(), a).is_cuda and a.to_sparse_csr().crow_indices().is_cuda",
    "s = ha.to_sparse().cuda(); s.indices().is_cuda and s.cpu().values().is_cpu",
    "s = ha.to_sparse_csr(); t = s.cuda(); s.is_cpu and t.is_cuda and s.values().data_ptr() != t.values().data_ptr()",
    "s = ha.to_sparse(); t = s.cuda(); s.is_cpu and t.is_cuda and t.cpu().is_cpu and t.is_cuda",
    "x.grad = x * 1; torch.optim.AdamW([x], lr=torch.tensor(0.1), fused=True).step(); x.is_cuda",
    "torch.nested.nested_tensor([h, h[:2]], device='cuda').is_cuda and torch.linalg.svd(a, driver='gesvd').S.is_cuda",
    "copy.deepcopy(torch.Generator('cuda')).device.type == 'cuda'",
    "torch.cuda.memory_stats()['allocated_bytes.all.peak'] >= 0",
    "torch.distributions.Beta(x.abs().half(), x.abs().half()).sample().dtype is torch.float16",
    "cast(lambda: torch.cdist(a.half(), a.half())) is torch.float32",
    "((x > 0).to(float) * x).is_cuda and x.to(int).is_cuda and h.to(dtype=bool).is_cpu",
    "torch.tensor([1.0], device='cuda', pin_memory=True).is_cuda",
    "layer = nn.TransformerEncoderLayer(8, 1).cuda(); batch = a.repeat(1, 2)[None];"
    " sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)(layer)(batch).is_cuda",
    "IgnoresHostInput.apply(x.requires_grad_(), h).sum().backward(); x.grad.is_cuda",
    "x.numpy(force=True).tolist() == x.tolist() == x.cpu().numpy().tolist()",
    "x.cuda() is x and x.to('cuda:0') is x and h.cpu() is h and x.cpu().add_(1)[0] != x[0].item()",
    "copy.deepcopy(x).is_cuda and pickle.loads(pickle.dumps(x)).is_cuda and copy.copy(x).is_cuda",
    "saved(x).is_cuda and saved(h).is_cpu and saved(x, 'cpu').is_cpu and saved(h, 'cuda').is_cuda",
    "saved(x, lambda storage, _: storage).is_cpu and saved(h, lambda storage, _: storage.cuda(0)).is_cuda",
    "repr(index) == f'{index}' == \"tensor([0, 1, 2, 3], device='cuda:0')\" and 'cuda' not in repr(h)",
    "repr(x[:1].double().requires_grad_()).endswith(\"device='cuda:0', dtype=torch.float64, requires_grad=True)\")",
    "isinstance(x, torch.cuda.FloatTensor) and not isinstance(h, torch.cuda.FloatTensor)",
    "type(torch.as_tensor(h.as_subclass(Sub), device='cuda')) is torch.Tensor",
    "Sub([1.0]).is_cpu and type(Sub(x)) is Sub and Sub(x).is_cuda",
    "torch.linspace(x[0], x[3], 3).is_cpu and F.ctc_loss(ha[:, None], index[None, 1:2], [4], [1]).is_cpu",
    "x.requires_grad_().sum().backward(torch.tensor(2.0)); x.grad.is_cuda",
    "torch.autograd.gradcheck(torch.sin, x.double().requires_grad_(), check_batched_grad=True)",
    "torch.cuda.sparse.FloatTensor(index[None], x, (4,)).to_dense().equal(x)",
    "y = h.as_subclass(Sub).cuda() + x; type(y) is Sub and y.is_cuda",
    "torch.tensor(x).is_cuda and torch.as_tensor(x).is_cuda and x.new_tensor([1]).is_cuda and x.new(2).is_cuda",
    "h.pin_memory()[:2].is_pinned() and not h.is_pinned() and next(iter(DataLoader(ha, pin_memory=True))).is_pinned()",
    "h.requires_grad_(); y = h.cuda(); y.sum().backward(); h.grad.is_cpu and not y.is_leaf",
    "x.requires_grad_(); (x.cpu() * h).sum().backward(); x.grad.is_cuda",
    "s = torch.tensor(2.0, requires_grad=True); (x * s).sum().backward(); s.grad.is_cpu",
    "s = torch.tensor(2.0, requires_grad=True); torch.autograd.grad((x * s.exp()).sum(), s)[0].is_cpu",
    "h.requires_grad_(); x.copy_(h).sum().backward(); h.grad.is_cpu",
    "h.requires_grad_(); x[:2] = h[:2]; x.sum().backward(); h.grad.is_cpu",
    "x.requires_grad_(); h.requires_grad_(); (x[1:].sum().cpu() + h[1:].sum()).backward();"
    " x.grad.is_cuda and h.grad.is_cpu",
    "x.requires_grad_(); checkpoint(lambda y: F.dropout(y), x, use_reentrant=True).sum().backward(); x.grad.is_cuda",
    "x.requires_grad_(); y = offloaded(lambda: x.exp().sum()); y.backward(); x.grad.is_cuda",
    "torch.func.jacrev(torch.sin)(x).is_cuda and torch.func.jacfwd(torch.sin)(x).is_cuda",
    "torch.func.grad(lambda y: y.cuda().mul(x).sum())(h).is_cpu",
    "ys = torch._foreach_add([x, h], [x, h]); ys[0].is_cuda and ys[1].is_cpu",
    "torch.cuda.manual_seed(1); y = torch.rand_like(x); torch.cuda.manual_seed(1); y.equal(torch.rand_like(x))",
    "torch.randn(2, device='cuda', generator=torch.Generator('cuda')).is_cuda",
    "cast(lambda: a @ a) is torch.bfloat16 and cast(lambda: ha @ ha) is torch.float32",
    "cast(lambda: F.linear(a, a), torch.float16) is torch.float16",
    "cast(lambda: a.double() @ a.double()) is torch.float64",
    "cast(lambda: (a @ a).softmax(1)) is cast(lambda: (a @ a).sum()) is cast(lambda: (a @ a) ** 2) is torch.float32",
    "cast(lambda: F.layer_norm(a @ a, [4])) is cast(lambda: F.cross_entropy(a @ a, index)) is torch.float32",
    "cast(lambda: (a @ a).norm()) is torch.float32 and cast(lambda: (a @ a).relu().mean()) is torch.bfloat16",
    "cast(lambda: torch.addcmul(a, a @ a, a @ a)) is torch.float32",
    "cast(lambda: (a @ a).sum(dtype=torch.float64)) is torch.float64 and cast(index.sum) is torch.int64",
    "cast(lambda: nn.MultiheadAttention(4, 2).cuda()(a, a, a)[0]) is torch.bfloat16",
    "cast(lambda: nn.LSTM(4, 2).cuda()(a)[0], torch.float16) is torch.float16",
    "cast(lambda: a @ a, device='cpu') is torch.float32 and cast(lambda: ha @ ha, device='cpu') is torch.bfloat16",
    "attend(torch.float32, SDPBackend.EFFICIENT_ATTENTION).is_cuda",
    "attend(torch.float16, SDPBackend.FLASH_ATTENTION).dtype is torch.float16",
    "torch.histc(index, 2).dtype is torch.int64 and torch.histc(index, 2).tolist() == [2, 2]",
    "torch.fft.rfft(x.half()).dtype is torch.complex32",
    "torch.fft.irfft(torch.fft.rfft(x.half())).dtype is torch.float16",
    "F.avg_pool3d(a.half().view(1, 1, 4, 4), 1).dtype is torch.float16 and mask.abs().dtype is torch.bool",
    "torch.accelerator.current_accelerator().type == 'cuda' and torch.accelerator.current_stream().device == x.device",
    "torch.accelerator.synchronize(); h.to(torch.accelerator.current_accelerator()).is_cuda",
]
if torch.__version__ >= "2.8":
    RUNS += [
        "torch.addmm(a, a.half(), a.half(), out_dtype=torch.float32).dtype is torch.float32",
        "torch.mm(a.half(), a.half(), torch.float32, out=a).dtype is torch.float32",
        "torch.bmm(a[None].bfloat16(), a[None].bfloat16(), out_dtype=torch.float32).dtype is torch.float32",
    ]


class Sub(torch.Tensor):
    pass


class MixesInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * torch.ones(4))


class GivesHostGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: torch.ones(4))


class IgnoresHostInput(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, constant: x.clone())
    backward = staticmethod(lambda ctx, gradient: (gradient, gradient))


def saved(tensor, map_location=None):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location)


def cast(compute, dtype=torch.bfloat16, device="cuda"):
    with torch.autocast(device, dtype):
        return compute().dtype


def attend(dtype, backend=None):
    if backend is not None:
        with sdpa_kernel(backend):
            return attend(dtype)
    query = torch.ones(1, 1, 8, 8, dtype=dtype, device="cuda")
    return F.scaled_dot_product_attention(query, query, query)


def scaled_step(model, batch):
    scaler = torch.amp.GradScaler()
    scaler.scale(model(batch).sum()).backward()
    scaler.step(torch.optim.SGD(model.parameters()))


def offloaded(compute):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return compute()


def names():
    host = {"h": torch.tensor([1.0, -2.0, 3.0, 4.0]), "ha": torch.eye(4) + 0.1, "hindex": torch.arange(4)}
    host["hmask"] = host["h"] > 0
    return globals() | host | {name[1:] or "x": tensor.cuda() for name, tensor in host.items()}


def holds(case):
    """Run a case of `RUNS`, and give the truth of its last expression."""
    before, _, last = case.rpartition("; ")
    exec(before, namespace := names())
    return bool(eval(last, namespace))
