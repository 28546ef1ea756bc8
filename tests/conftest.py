import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # each worker has a core; tests of threads name more
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads starve the other worker
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # set it to 0 to run tests/gpu on a GPU
if not os.environ["CUDA_VISIBLE_DEVICES"]:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when first imported, as by transformers

gc.set_threshold(50_000, 20, 50)  # with torch loaded, a full collection takes seconds

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    default = Path(__file__).parents[2] / "shared" / "data"
    parser.addoption("--data", default=default, type=Path, help="the folder of optional test data")


@pytest.fixture(scope="session")
def data(request):
    folder = request.config.getoption("--data")
    if not folder.is_dir():
        pytest.skip("the optional data folder is absent; give it with --data")
    return folder


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    """seeded("qwen3", **config) is the model string of a small checkpoint with random weights."""
    from tests.support.models import write_model

    made = {}

    def model(family="llama", **changes):
        key = repr((family, changes))
        if key not in made:
            made[key] = f"hf:{write_model(tmp_path_factory.mktemp(family), family, **changes)}"
        return made[key]

    return model


@pytest.fixture(scope="session")
def dense(seeded):
    return seeded("llama")


@pytest.fixture(scope="session")
def hybrid(seeded):
    return seeded("qwen3_5")


@pytest.fixture(params=["dense", "hybrid"])
def model(request):
    return request.getfixturevalue(request.param)
