"""The package loads torch only when it is needed, and is ready for it whenever it comes."""

from pathlib import Path

import pytest

import tensorkit

STORED = Path(__file__).parent / "stored" / "tracked_v1.pt"


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_the_command_answers_without_torch(run_python, option):
    code = f"""
    import atexit, sys
    from tensorkit.cli.main import main
    atexit.register(lambda: print("torch" in sys.modules))
    main([{option!r}])
    """
    printed = run_python(code)
    assert printed.endswith("\nFalse") and ("usage" if option == "--help" else tensorkit.__version__) in printed


@pytest.mark.parametrize("imports", ["tensorkit, torch", "torch, tensorkit"])
def test_importing_is_enough_to_load_a_tracked_tensor(run_python, imports):
    code = f"import {imports}\nloaded = torch.load({str(STORED)!r})\nprint('provenance=' in repr(loaded))"
    assert run_python(code) == "True"


def test_a_first_use_in_a_block_of_torchs_makes_no_tensor_there(run_python):
    code = """
    import importlib, pkgutil, tensorkit, torch
    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert not isinstance(result, torch.Tensor), func
            return result
    with Calls():
        print(all(getattr(tensorkit, name) for name in tensorkit.__all__), set(tensorkit.__all__) < set(dir(tensorkit)))
    """
    assert run_python(code) == "True True"
