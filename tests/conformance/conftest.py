from functools import cache

import pytest
from conformance.families import FAMILIES, save_model


@pytest.fixture(scope="session")
def make_family_model(tmp_path_factory):
    """A function that returns the directory of a family's tiny model. Tests must not modify it."""

    @cache
    def make_model(family_name):
        return save_model(FAMILIES[family_name], tmp_path_factory.mktemp("family"))

    return make_model
