"""Builds `host_device.cpp`, and makes it this process's accelerator, for good."""

import contextlib
import ctypes
import hashlib
import os
import shutil
import subprocess
import types
from pathlib import Path

import torch

NAME = "second"
SOURCE = Path(__file__).with_suffix(".cpp")


def compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


def build(folder):
    """The shared library for this source and this torch."""
    home = Path(torch.__file__).parent
    library = folder / f"{hashlib.sha256(SOURCE.read_bytes() + bytes(home)).hexdigest()[:12]}-{torch.__version__}.so"
    if not library.exists():
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        compiling = ["-std=c++20", "-shared", "-fPIC", abi, f"-I{home}/include"]
        linking = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
        unfinished = library.with_suffix(f".{os.getpid()}")
        subprocess.run([compiler(), SOURCE, *compiling, *linking, "-o", unfinished], check=True)
        unfinished.replace(library)
    return library


def device_module(level):
    """What torch expects to find as `torch.second`, in the way of `torch.cuda`."""
    module = types.ModuleType(NAME)
    module.is_available = module.is_initialized = lambda: True
    module.device_count, module.current_device = lambda: 1, lambda: 0
    module.device = lambda index: contextlib.nullcontext()
    module._is_in_bad_fork = lambda: False
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.get_sync_debug_mode = lambda: level.value
    module.set_sync_debug_mode = lambda value: setattr(level, "value", value)
    # Its operators draw from the CPU's generator. This one is for tests to draw from.
    module.default_generators = (generator := torch.Generator(),)
    module.manual_seed_all = generator.manual_seed
    module.get_rng_state = lambda device=0: generator.get_state()
    module.set_rng_state = lambda state, device=0: generator.set_state(state)
    return module


def install(folder):
    library = build(folder)
    torch.utils.rename_privateuse1_backend(NAME)
    torch.ops.load_library(library)
    module = device_module(ctypes.c_int.in_dll(ctypes.CDLL(library), "sync_debug_mode"))
    module.refuses_float64 = ctypes.c_int.in_dll(ctypes.CDLL(library), "refuses_float64")
    torch._register_device_module(NAME, module)
