"""FSDP2, and Hugging Face's tensor and expert parallelism, in two real processes."""

import socket

from tests.patch.ranks import CHECKS, RANKS
from tests.support import processes


def test_sharded_models(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    source = f"from tests.patch.ranks import main; main({str(tmp_path)!r})"
    process = processes.start(source, GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=1)
    assert processes.finish(process).count("passed") == RANKS * len(CHECKS)
