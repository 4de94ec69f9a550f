import pytest
from nodes import cluster


@pytest.fixture
def nodes():
    with cluster() as made:
        yield made
