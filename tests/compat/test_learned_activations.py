"""Hugging Face's Apertus (xIELU) and DAC (Snake) with our ops swapped in, the parameters' gradients too."""

import copy
import types

import torch
import torch.nn.functional as F
from transformers import ApertusConfig, ApertusForCausalLM, DacConfig, DacModel
from transformers.activations import XIELUActivation
from transformers.models.dac.modeling_dac import Snake1d

import cupy_act as ca
from tests.frameworks.torch_support import on_each_device


def xielu(self, x):
    alpha_p, alpha_n = F.softplus(self.alpha_p), self.beta + F.softplus(self.alpha_n)
    return ca.xielu(x, alpha_p=alpha_p, alpha_n=alpha_n, beta=self.beta, eps=self.eps)


def snake(self, x):
    """x is [batch, channels, time], and alpha [1, channels, 1]."""
    alpha = self.alpha.flatten()
    return ca.snake(x.mT, alpha=alpha, beta=alpha).mT


def assert_same_training_step(model, kind, forward, output_of, learned):
    with torch.no_grad():
        for module in model.modules():
            for parameter in module.parameters() if isinstance(module, kind) else ():
                parameter.uniform_(0.5, 1.5)
    swapped = copy.deepcopy(model)
    for module in swapped.modules():
        if isinstance(module, kind):
            module.forward = types.MethodType(forward, module)

    expected, got = output_of(model), output_of(swapped)
    dy = torch.randn_like(expected)
    torch.testing.assert_close(got, expected)
    expected.backward(dy)
    got.backward(dy)
    theirs, ours = ({n: p.grad for n, p in each.named_parameters() if p.grad is not None} for each in (model, swapped))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-12)
    assert [bool(gradient.any()) for name, gradient in ours.items() if "alpha" in name] == [True] * learned


@on_each_device
def test_apertus(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    config = ApertusConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.3)
    tokens, model = torch.randint(64, (2, 7), device=device), ApertusForCausalLM(config).to(device, torch.float64)
    assert_same_training_step(model, XIELUActivation, xielu, lambda model: model(tokens).logits, learned=4)


@on_each_device
def test_dac(device):
    torch.manual_seed(0)
    config = DacConfig(encoder_hidden_size=4, decoder_hidden_size=16, downsampling_ratios=[2, 2], n_codebooks=1)
    audio, model = torch.randn(2, 1, 32, dtype=torch.float64, device=device), DacModel(config).to(device, torch.float64)
    for module in model.modules():  # its own small weights leave the sine nearly straight
        if isinstance(module, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            module.reset_parameters()
    snakes = sum(isinstance(module, Snake1d) for module in model.modules())
    assert_same_training_step(model, Snake1d, snake, lambda model: model.decoder(model.encoder(audio)), snakes)
