import pytest

pytest.register_assert_rewrite("oracle")


@pytest.fixture(scope="session", autouse=True)
def end_jobs():
    import ranks

    yield
    while ranks.jobs:
        ranks.jobs.popitem()[1].end()
