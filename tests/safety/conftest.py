import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def scratch():
    """A folder for tests that make thousands of files: in memory, where the system has that."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    ) as d:
        yield Path(d).resolve()
