"""DistilBERT (Sanh et al., 2019) with a classification head, for inference.

The attribute names are the keys of the published weights, so those load as they are.
"""

from typing import Any

import aiograd
from aiograd import Tensor, nn
from aiograd.nn import functional as F

LAYER_NORM_EPS = 1e-12


class Block(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, hidden = config["dim"], config["hidden_dim"]
        self.heads = config["n_heads"]
        self.activation = {"gelu": F.gelu, "relu": F.relu}[config["activation"]]
        self.attention = nn.ModuleDict({f"{role}_lin": nn.Linear(width, width) for role in ("q", "k", "v", "out")})
        self.sa_layer_norm = nn.LayerNorm(width, LAYER_NORM_EPS)
        self.ffn = nn.ModuleDict({"lin1": nn.Linear(width, hidden), "lin2": nn.Linear(hidden, width)})
        self.output_layer_norm = nn.LayerNorm(width, LAYER_NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (self.attention[f"{role}_lin"](x).unflatten(2, (self.heads, -1)).transpose(1, 2) for role in "qkv")
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.sa_layer_norm(x + self.attention.out_lin(mixed))
        return self.output_layer_norm(x + self.ffn.lin2(self.activation(self.ffn.lin1(x))))


class DistilBertClassifier(nn.Module):
    """`config` is the content of the model's config.json."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, names = config["dim"], config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
        self.labels = [names[str(number)] for number in range(len(names))]
        self.longest_input = config["max_position_embeddings"]
        embeddings = {
            "word_embeddings": nn.Embedding(config["vocab_size"], width),
            "position_embeddings": nn.Embedding(self.longest_input, width),
            "LayerNorm": nn.LayerNorm(width, LAYER_NORM_EPS),
        }
        transformer = {"layer": nn.Sequential(*(Block(config) for _ in range(config["n_layers"])))}
        self.distilbert = nn.ModuleDict(
            {"embeddings": nn.ModuleDict(embeddings), "transformer": nn.ModuleDict(transformer)}
        )
        self.pre_classifier = nn.Linear(width, width)
        self.classifier = nn.Linear(width, len(self.labels))

    def embed(self, ids: list[int]) -> Tensor:
        """The word vectors of one text, of shape (length, width)."""
        return self.distilbert.embeddings.word_embeddings(aiograd.tensor(ids))

    def forward(self, word_vectors: Tensor) -> Tensor:
        """Logits, from vectors of shape (batch, length, width). It starts from vectors, as ids have no gradient."""
        embeddings = self.distilbert.embeddings
        x = embeddings.LayerNorm(word_vectors + embeddings.position_embeddings.weight[: word_vectors.shape[1]])
        first_token = self.distilbert.transformer.layer(x)[:, 0]
        return self.classifier(self.pre_classifier(first_token).relu())
