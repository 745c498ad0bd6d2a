import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def release() -> Path:
    """The folder that //:release makes."""
    return Path(os.environ["RELEASE"]).absolute()


@pytest.fixture(scope="session")
def version() -> str:
    return os.environ["VERSION"]
