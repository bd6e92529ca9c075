"""The table of cases, on the pretend GPU. `make test-gpu` expects the same outcomes of a real one."""

import pytest
import torch
from gpu_cases import REFUSED, RUNS, holds, names

from tensorkit import find_syncs, pretend_gpu

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["pretend_gpu", "find_syncs", pytest.param("real", marks=pytest.mark.accelerator)])
def gpu(request):
    if (request.param == "real") != torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU" if request.param == "real" else "needs a machine with no CUDA")
    with find_syncs(pretend_gpu=True) if request.param == "find_syncs" else pretend_gpu():
        yield


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case, gpu):
    (error, words), namespace = REFUSED[case], names()
    with pytest.raises(error, match=words):
        exec(case, namespace)


@pytest.mark.parametrize("case", RUNS)
def test_runs(case, gpu):
    assert holds(case)
