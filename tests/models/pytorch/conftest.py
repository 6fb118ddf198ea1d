import pytest

from tests.support.model_types import pytorch_in_this_process


@pytest.fixture
def no_subprocess():
    """A new process takes seconds to import PyTorch, so only a few tests start one."""
    with pytorch_in_this_process():
        yield
