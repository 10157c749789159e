import pytest
import torch

pytest.register_assert_rewrite("tests.patch.support")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def without_tf32(monkeypatch):
    """cuDNN would round a convolution's float32 to it."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, without_tf32):
    return request.param
