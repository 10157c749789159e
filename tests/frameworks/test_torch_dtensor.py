"""DTensor, in real processes. One test runs every check of `torch_ranks`, as starting them is the cost."""

import socket

from tests.support import processes


def test_sharding_changes_no_result(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    source = f"from tests.frameworks.torch_ranks import main; main({str(tmp_path)!r})"
    processes.finish(processes.start(source, GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=1))
    logs = [path.read_text() for path in sorted(tmp_path.glob("*.log"))]
    assert len(logs) == 4
    for log in logs:
        assert log.startswith("passed") and "FAILED" not in log, log
