"""Other projects' code on the pretend GPU: their CUDA-only tests, unchanged, and the bugs that tensorkit grew from."""

import os
import re
import subprocess
import sys
import tarfile
from importlib.metadata import version

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA")]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("release", "selection", "least"),
    [
        (f"gpytorch=={version('gpytorch')}", ["test", "-k", "cuda"], 70),
        ("pytorch-ignite==0.5.5", ["tests/ignite/metrics/regression", "-k", "cuda", "-m", "not distributed"], 100),
    ],
    ids=["gpytorch", "ignite"],
)
def test_their_cuda_tests_pass(release, selection, least, tmp_path):
    pip("download", "--no-binary", release.partition("=")[0], "--dest", tmp_path, release)
    (archive,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    command = [sys.executable, "-m", "pytest", "-p", "tensorkit.pytest_gpu", "-q", "-o", "addopts=", *selection]
    done = subprocess.run(command, cwd=tmp_path / archive.name.removesuffix(".tar.gz"), capture_output=True, text=True)
    assert done.returncode == 0 and "; 0 skipped because" in done.stdout, done.stdout[-4000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= least


def test_the_three_bugs_show_in_the_old_releases_and_not_in_ours(run_python, tmp_path):
    pip("install", "--target", tmp_path / "old", "gpytorch==1.9.1", "linear_operator==0.3.0", "pyro-ppl==1.8.4")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path / "old"), os.environ.get("PYTHONPATH", "")])}
    code = """
        import gpytorch, numpy as np, pyro.ops.provenance, torch
        import fastai.torch_core
        import tensorkit

        with tensorkit.pretend_gpu():
            x = torch.ones(2, device="cuda")
            for constraint in (gpytorch.constraints.Interval(0, 1).cuda(), tensorkit.Interval(0, 1).cuda()):
                with tensorkit.find_syncs() as found:
                    constraint.transform(x)
                print(sum(sync.count for sync in found))
            for home in (fastai.torch_core, tensorkit):
                print(home.tensor(np.ones(2), pin_memory=True).is_pinned())
            for home in (pyro.ops.provenance, tensorkit):
                print(len(torch.as_tensor(home.ProvenanceTensor(x, frozenset("a")), device="cuda")))
    """
    assert run_python(code, env=env).split() == ["2", "0", "False", "True", "0", "2"]


def test_trls_default_fine_tune_of_a_mixtral(run_python):
    code = """
        import tensorkit

        with tensorkit.pretend_gpu():
            import datasets, tokenizers, transformers, trl

            words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"P": 0, "E": 1, "a": 2, "b": 3}, unk_token="a"))
            words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="P", eos_token="E")
            sizes = dict(vocab_size=4, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_local_experts=2)
            model = transformers.MixtralForCausalLM(
                transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
            )
            before, data = model.lm_head.weight.clone(), datasets.Dataset.from_dict({"text": ["a b a"] * 16})
            options = trl.SFTConfig("run", max_steps=2, tf32=True, report_to=[])
            trl.SFTTrainer(model, options, train_dataset=data, processing_class=tokenizer).train()
            print(model.device, model.lm_head.weight.cpu().equal(before))
    """
    assert run_python(code).splitlines()[-1] == "cuda:0 False"
