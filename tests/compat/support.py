"""Compares float32 tensors with those of a peer that rounds after every step."""

import torch


def assert_same_results(ours, theirs, share):
    """Each tensor is within `share` of the peer's largest value."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        largest = float(expected.detach().abs().max())
        assert largest > 0, name
        torch.testing.assert_close(
            ours[name], expected, rtol=0, atol=share * largest, msg=lambda text, name=name: f"{name}: {text}"
        )
