"""DTensor, in real processes. One test runs every check of `torch_ranks`, as starting them is the cost."""

import socket

import pytest

from tests.support import processes


def test_sharding_changes_no_result(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    source = f"from tests.frameworks.torch_ranks import main; main({str(tmp_path)!r})"
    processes.finish(processes.start(source, GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=1))
    logs = [path.read_text() for path in sorted(tmp_path.glob("*.log"))]
    assert len(logs) == 4
    for log in logs:
        assert log.startswith("passed") and "FAILED" not in log, log


@pytest.mark.parametrize(
    "function", ["ca.relu", "torch.compile(lambda x: ca.relu(x), backend='eager', fullgraph=True)"]
)
@pytest.mark.thorough
def test_another_finder_serves_the_import(function):
    code = f"""
        import importlib.machinery, sys, torch, cupy_act as ca
        sys.meta_path.insert(0, importlib.machinery.PathFinder)
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore

        assert "cupy_act._frameworks.torch.sharding" not in sys.modules
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        x = DTensor.from_local(torch.tensor([[-1.0, 2.0]]), init_device_mesh("cpu", (2,)), [Shard(0)])
        print({function}(x).to_local().tolist())
    """
    assert processes.finish(processes.start(code)) == "[[0.0, 2.0]]"
