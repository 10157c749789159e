"""Trains the MLP with PyTorch's autograd, on the GPU if there is one."""

import problem
import torch

import cupy_act as ca


def train():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, probs, target = (torch.tensor(array, device=device) for array in problem.data())
    w_in, bias, w_out = (torch.tensor(array, device=device, requires_grad=True) for array in problem.weights())

    losses = []
    for _ in range(problem.STEPS):
        hidden = ca.swiglu(x @ w_in, bias=bias, row_scale=probs, limit=problem.LIMIT)
        loss = torch.nn.functional.mse_loss(hidden @ w_out, target)
        losses.append(loss.item())

        loss.backward()
        with torch.no_grad():
            for weight in (w_in, bias, w_out):
                weight -= problem.LEARNING_RATE * weight.grad
                weight.grad = None
    return losses


if __name__ == "__main__":
    problem.report(train())
