import pytest

from bulkhead import Engine
from tests.checkpoints import reference_model, write_adapter
from tests.fault_injection import FaultInjector


@pytest.fixture(scope="session")
def reference(tiny_llama):
    return reference_model(tiny_llama)


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(folder / name, tiny_llama, seed, 2 + seed) for seed, name in enumerate("abc")}


@pytest.fixture(scope="session")
def start(tiny_llama, adapters):
    """Starts an engine with three adapters for two slots."""

    def start(**settings):
        engine = Engine(tiny_llama, **{"standby": False, "enable_lora": True, "max_loras": 2, **settings})
        for name, folder in adapters.items():
            engine.add_lora(name, folder)
        return engine

    return start


@pytest.fixture(scope="session")
def engine(start):
    with start() as engine:
        yield engine


@pytest.fixture(scope="session")
def cramped(start):
    """Chunks every prompt, and preempts."""
    with start(max_num_batched_tokens=7, num_kv_blocks=8) as engine:
        yield engine


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """An injector for engines that a whole module shares."""
    injector = FaultInjector(tmp_path_factory.mktemp("faults"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in injector.env.items():
            patch.setenv(name, value)
        yield injector


@pytest.fixture
def injector(tmp_path, monkeypatch):
    (tmp_path / "injector").mkdir()
    injector = FaultInjector(tmp_path / "injector")
    for name, value in injector.env.items():
        monkeypatch.setenv(name, value)
    return injector
