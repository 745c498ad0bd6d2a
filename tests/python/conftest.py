import pytest

pytest.register_assert_rewrite("oracle")


def pytest_runtest_setup(item: pytest.Item) -> None:
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.fail("this case needs a GPU, and none is visible", pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def end_jobs():
    import ranks

    yield
    ranks.end_jobs()
