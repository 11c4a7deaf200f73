import signal

import mne
import pytest

from study.data import simulate
from study.report import figures
from study.tests.helpers import PASSAGES
from test_silentread import headset, libdsi, write_llama  # noqa: F401  Two of them are fixtures.

mne.set_log_level("error")
# A shell's background job ignores Ctrl-C, and so would the commands that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_llama(folder, [" ".join(words) for words in PASSAGES])
    return folder


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    simulate.simulate(folder := tmp_path_factory.mktemp("simulated"), 10)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, llama):
    """Options for a fit of a few seconds."""
    model = dict(width=2, head=16, dim=8, transformer_layers=1, transformer_heads=1, llm=llama)
    return dict(preset="quick", rate_hz=50, epochs=2, **model, cache=tmp_path_factory.mktemp("c"))


@pytest.fixture(scope="session")
def quick(tiny):
    """The same as flags."""
    return [str(x) for name, value in tiny.items() for x in (f"--{name.replace('_', '-')}", value)]


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setattr(figures, "find_spec", lambda name: None)
