"""Files that PyTorch wrote in dtypes that aiograd lacks."""

import os

import pytest
import safetensors.torch
import torch
import transformers

WRITE = """
import sys, torch, transformers, safetensors.torch
config = transformers.LlamaConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(sys.argv[1])
codes, names = torch.arange(256).to(torch.uint8), ["float8_e4m3fn", "float8_e5m2"]
narrow = {name: codes.clone().view(getattr(torch, name)) for name in names} | {"bf": torch.randn(3, 5).bfloat16()}
safetensors.torch.save_file(narrow, sys.argv[1] + "/narrow")
wide = {name: each.float() for name, each in narrow.items()}
wide["head"] = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).lm_head.weight.float()
wide["limits"] = torch.tensor([[x.min, x.max, x.eps, x.tiny] for x in [torch.finfo(y.dtype) for y in narrow.values()]])
safetensors.torch.save_file(wide, sys.argv[1] + "/wide")
"""


def test_they_load_widened(run, tmp_path):
    run(os.environ["ORACLE"], "-c", WRITE, tmp_path)
    wide = safetensors.torch.load_file(tmp_path / "wide")
    head, limits = wide.pop("head"), wide.pop("limits")
    for narrow in (
        safetensors.torch.load_file(tmp_path / "narrow"),
        safetensors.torch.load((tmp_path / "narrow").read_bytes()),
    ):
        torch.testing.assert_close(narrow, wide, rtol=0, atol=0, equal_nan=True)
    ours = map(torch.finfo, [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
    assert [[x.min, x.max, x.eps, x.tiny] for x in ours] == limits.tolist()
    with pytest.warns(UserWarning, match="aiograd has no bfloat16"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.dtype is torch.float32 and model.lm_head.weight.equal(head)
    assert model.generate(torch.tensor([[3, 4]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
