import functools
import os
from pathlib import Path

import pytest

from kshot.engine.files import bound_hub_timeout

pytest_plugins = ["tests.gpu"]
bound_hub_timeout()  # for the references that transformers downloads


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets."""
    if not os.environ.get("KSHOT_DATA"):
        pytest.skip("KSHOT_DATA is not set")
    return Path(os.environ["KSHOT_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family, auto_class=None, **config)` gives the folder of a tiny random checkpoint."""
    from tests.tiny import save_tiny_model

    @functools.cache
    def build(family="gpt2", auto_class=None, **config):
        return str(save_tiny_model(tmp_path_factory.mktemp(family), family, auto_class, **config))

    return build
