"""A patched model among the usual tools: Trainer, LoRA, checkpointing and Liger."""

import copy
import functools
import runpy
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Trainer, TrainingArguments

import cupy_act as ca
from tests.patch.support import differences, fused_calls, trained, twins
from tests.patch.tiny import TOLERANCE, VOCABULARY, shared_model, tokens

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[2] / "examples" / "hugging_face.py"

PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten._grouped_mm.default, torch.ops.aten.convolution.default]
CHECKPOINTING = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, PRODUCTS),
    },
}


@pytest.mark.parametrize("way", CHECKPOINTING)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "qwen3_next"])
def test_gradient_checkpointing(kind, way, device):
    patched, plain, report = twins(shared_model(kind, layers=2).to(device))
    patched.gradient_checkpointing_enable(CHECKPOINTING[way])
    with fused_calls(patched) as calls:
        got = trained(patched)
    assert not differences(got, trained(plain), TOLERANCE)
    assert set(calls) == set(report.fused) and all(map(all, calls.values()))
    assert len(calls["model.layers.0.input_layernorm"]) == 2


def with_lora(model, **options):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, task_type="CAUSAL_LM", **{"target_modules": "all-linear", **options}))


def losses(model, rows, folder):
    """Of each step."""
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=len(rows),
        learning_rate=3e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=model.device.type == "cpu",
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_fine_tunes_alike(patched, plain, rows, folder):
    with fused_calls(patched) as calls:
        got = losses(patched, rows, folder)
    assert got == pytest.approx(losses(plain, rows, folder), rel=1e-4) and got[-1] < got[0]
    assert any(name.endswith("mlp") for name in calls) and all(map(all, calls.values()))


@pytest.mark.parametrize("is_patched_first", [True, False])
def test_trainer_with_lora(is_patched_first, tmp_path):
    model, plain = shared_model("llama", layers=2), with_lora(shared_model("llama", layers=2))
    if is_patched_first:
        ca.patch(model)
    model = with_lora(model)
    if not is_patched_first:
        ca.patch(model)
    assert_fine_tunes_alike(model, plain, tokens(), tmp_path)


ADAPTERS = {
    "linear layers": ("llama", {"lora_dropout": 0.5}),
    "a copied norm": ("llama", {"modules_to_save": ["input_layernorm"]}),
    "experts": (
        "qwen3_moe",
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


@pytest.mark.parametrize("is_patched_first", [True, False])
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_gradients_of_adapters(name, is_patched_first, device):
    kind, options = ADAPTERS[name]
    adapted = functools.partial(with_lora, init_lora_weights=False, **options)
    model, plain = shared_model(kind, layers=2), adapted(shared_model(kind, layers=2)).to(device)
    if is_patched_first:
        ca.patch(model)
    model = adapted(model).to(device)
    if not is_patched_first:
        ca.patch(model)
    with fused_calls(model) as calls:
        got = trained(model)
    assert not differences(got, trained(plain), TOLERANCE)
    assert len(calls) == len(ca.patch(shared_model(kind, layers=2)).fused) and all(map(all, calls.values()))


@pytest.mark.network
@pytest.mark.thorough
def test_a_pretrained_model(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    patched, plain, report = twins(AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32))
    assert len(report.fused) == 91 and not report.skipped
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ours, theirs = (model.generate(**prompt, max_new_tokens=24, do_sample=False) for model in (patched, plain))
    assert torch.equal(ours, theirs) and "Paris" in tokenizer.decode(ours[0])
    assert_fine_tunes_alike(with_lora(patched), with_lora(plain), ours, tmp_path)


@pytest.mark.bridge
def test_the_example(tmp_path, monkeypatch, capsys):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    shared_model("llama", layers=2).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    before, report, *_, after = capsys.readouterr().out.splitlines()
    assert report == "Fused 7 modules" and before == after and len(before.split()) > 5


@pytest.mark.gpu
@pytest.mark.parametrize("is_patched_first", [True, False])
def test_beside_ligers_loss_and_rotary_embedding(is_patched_first, monkeypatch, device="cuda"):
    from liger_kernel.transformers import apply_liger_kernel_to_llama, liger_rotary_pos_emb

    plain = shared_model("llama", layers=2).to(device)
    model, expected, code = copy.deepcopy(plain), trained(plain), sys.modules[type(plain).__module__]
    monkeypatch.setattr(code, "apply_rotary_pos_emb", code.apply_rotary_pos_emb)  # Liger replaces it for all models
    steps = [ca.patch, lambda model: apply_liger_kernel_to_llama(model=model, rms_norm=False, swiglu=False)]
    for step in steps if is_patched_first else steps[::-1]:
        step(model)
    with fused_calls(model) as calls:
        got = trained(model)
    assert not differences(got, expected, TOLERANCE)
    assert len(calls) == 7 and all(map(all, calls.values()))
    ids = tokens(device)
    assert code.apply_rotary_pos_emb is liger_rotary_pos_emb and model(ids, labels=ids).logits is None
