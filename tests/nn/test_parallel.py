"""Expert parallelism and FSDP2, in two real processes."""

import socket

import numpy as np
import pytest
import torch

from examples import expert_parallel as example
from tests.nn import plain
from tests.support import processes


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """The ranks' logs, and what the example printed. Both fork from one interpreter, as its imports are the cost."""
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    source = f"""
        import runpy
        from tests.nn.ranks import main

        main({str(folder)!r})
        runpy.run_path({example.__file__!r}, run_name="__main__")
    """
    process = processes.start(source, GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=1)
    printed = processes.finish(process)
    return [path.read_text() for path in sorted(folder.glob("*.log"))], printed


def test_two_ranks_give_the_loss_and_the_gradients_of_one(outputs):
    logs, _ = outputs
    assert len(logs) == 2
    for log in logs:
        assert log.startswith("passed") and "FAILED" not in log, log


def test_the_example_trains_as_one_plain_process(outputs):
    losses = [float(line.split()[-1]) for line in outputs[1].splitlines()]
    router, experts, x, target = example.problem()
    optimizer = torch.optim.SGD([*router.parameters(), *experts.parameters()], example.LEARNING_RATE)
    expected = []
    for _ in range(example.STEPS):
        logits, ids = router(x).topk(example.TOP_K)
        loss = (plain.experts(dict(experts.named_parameters()), x, ids, logits.softmax(-1)) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(losses, expected, rtol=1e-5, atol=1e-6)  # printed to 6 decimals
    assert losses[-1] < losses[0] / 2
