import pytest
import torch

import ranks


def pytest_collection_finish(session):
    """Imports the framework once for all ranks, unless that would start CUDA before they fork."""
    if not torch.cuda.is_available():
        modules = {item.module.__name__ for item in session.items}
        ranks.context.set_forkserver_preload(sorted(modules))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.fail("this case needs a GPU, and none is visible", pytrace=False)


@pytest.fixture
def last_case_of_its_ranks():
    """For a case that kills a rank, or leaves a group that has failed."""
    yield
    ranks.end_jobs()


def pytest_sessionfinish():
    ranks.end_jobs()
