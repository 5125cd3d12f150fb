"""transformers: small models of many families and their gradients."""

import torch
import transformers as T
from common import *

TEXT = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 24}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
BOTH = {"vocab_size": 50, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 2}
SIDES = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
ids, mask = labels("ids", 40, 2, 7) + 3, torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
text, pixels = {"input_ids": ids, "attention_mask": mask}, {"pixel_values": data("image", 2, 3, 32, 32)}
CASES = {
    **dict.fromkeys(["roberta", "deberta-v2", "mpnet", "electra", "gpt_neox", "bloom", "falcon"], (TEXT, text)),
    **dict.fromkeys(["llama", "qwen3", "gemma2", "phi3", "modernbert", "nemotron"], (DECODER, text)),
    "mixtral": (DECODER | {"num_local_experts": 3}, text),
    "mamba": ({"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1}, text),
    "t5": (BOTH | {"d_kv": 4, "d_ff": 8, "num_layers": 1}, text | {"decoder_input_ids": ids}),
    "bart": (BOTH | SIDES, text),
    "marian": (BOTH | SIDES, text | {"decoder_input_ids": ids}),
    "whisper": (
        BOTH | SIDES | {"num_mel_bins": 4, "max_source_positions": 6, "bos_token_id": 1},
        {"input_features": data("mel", 2, 4, 12), "decoder_input_ids": ids},
    ),
    **dict.fromkeys(
        ["wav2vec2", "wavlm"],
        (
            TEXT
            | {"conv_dim": [4, 4], "conv_stride": [3, 2], "conv_kernel": [5, 3], "num_conv_pos_embedding_groups": 2},
            {"input_values": data("sound", 2, 90)},
        ),
    ),
    **dict.fromkeys(["vit", "dinov2", "siglip_vision_model"], (IMAGE, pixels)),
    "swin": ({"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}, pixels),
    "convnext": ({"hidden_sizes": [4, 8], "depths": [1, 1], "num_stages": 2}, pixels),
}

for name, (settings, inputs) in CASES.items():
    model = seed(T.AutoModel.from_config(T.AutoConfig.for_model(name, **settings))).eval()
    hidden = model(**inputs).last_hidden_state
    (hidden * data("c", *hidden.shape)).sum().backward()
    keep(name, hidden)
    keep(f"{name} gradients", torch.cat([x.grad.flatten()[:50] for x in model.parameters() if x.grad is not None]))
finish()
