"""transformers: the Trainer, with a checkpoint and a run that resumes from it."""

import tempfile

import transformers as T
from common import *

CONFIG = T.LlamaConfig(vocab_size=20, hidden_size=8, num_attention_heads=2, num_hidden_layers=1, intermediate_size=8)
ids = labels("ids", 20, 6)

with tempfile.TemporaryDirectory() as folder:
    for checkpoint in None, f"{folder}/checkpoint-2":
        model = seed(T.LlamaForCausalLM(CONFIG))
        settings = T.TrainingArguments(folder, max_steps=3, save_steps=2, learning_rate=0.05, report_to=[])
        T.Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}] * 4).train(checkpoint)
        keep(f"resumed {bool(checkpoint)}", model(ids[None]).logits)
finish()
