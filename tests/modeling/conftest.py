import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Building a model ends with gc.collect(), which would otherwise walk through all that pytest has imported."""
    gc.freeze()
