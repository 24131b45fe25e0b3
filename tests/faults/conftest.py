import pytest

from faults.trial import Trial


@pytest.fixture
def trial(site, once):
    return Trial(site, once)
