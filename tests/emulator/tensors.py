"""Lets PyTorch's CPU tensors stand for GPU memory, so that CI takes the path of a warm call with the real kernels."""

import contextlib
from unittest import mock

import torch

from cupy_act._frameworks.programs import Programs
from cupy_act._frameworks.torch import adapter

from . import SMALL_GPU, EmulatedGpu
from .compiler import twin_header


class _Card(EmulatedGpu):
    """Each launch may touch the tensors that were described or allocated for it."""

    def __init__(self):
        super().__init__(SMALL_GPU, twin_header)
        self.launches, self.plans = 0, 0

    def admit(self, tensor):
        storage = tensor.untyped_storage()
        self.memory = [*self.memory[-63:], (storage.data_ptr(), storage.data_ptr() + storage.nbytes(), None, True)]
        return tensor

    def launch(self, *arguments):
        self.launches += 1
        super().launch(*arguments)


@contextlib.contextmanager
def emulating_tensors():
    card, real = _Card(), adapter.ADAPTER

    def empty(shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().fill_(0xFF)
        return card.admit(tensor)

    def allocator(device):
        card.plans += 1
        return empty

    programs = Programs(real, allocator)
    changes = {
        "describe": lambda tensor: adapter.TorchAdapter.describe(real, card.admit(tensor)),
        "device_number": lambda device: 0,
        "gpu": lambda number: card,
        "stream": lambda device: 0,
        "programs": programs,
        "_ready": programs.ready,
    }
    with mock.patch.dict(vars(real), changes), mock.patch.object(adapter, "_device", lambda _: torch.device("cpu")):
        yield card
