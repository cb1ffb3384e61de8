import logging
import re

import pytest


@pytest.fixture
def get_used_kernels(caplog):
    """Returns a function that lists the kernels that the test has traced so far."""
    caplog.set_level(logging.INFO, "purejaxrl.kernels")
    return lambda: set(re.findall(r"Using (\w+)_kernel", caplog.text))
