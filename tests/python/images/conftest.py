import functools

import pytest


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """Returns a function that gives the folder of a family's tiny model."""
    from tiny_vlms import write_model

    return functools.cache(lambda family, seed=0: write_model(tmp_path_factory.mktemp(family), family, seed))
