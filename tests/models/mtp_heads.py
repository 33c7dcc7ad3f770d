"""Checkpoints with an MTP head under its published names, and the head in plain torch."""

import re
from dataclasses import replace

import torch
from safetensors.torch import load_file

from tests.models.editing import edit_weights
from tests.models.families import MODELS

_ONE_SPARSE_BLOCK = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
_ONE_ATTENDING_BLOCK = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}


class ReferenceHead:
    """transformers has no such head, so its block and its last norm are a model of one layer."""

    def __init__(self, folder, name):
        family, self._is_qwen = MODELS[name], name.startswith("qwen")
        self.model = family.write(folder)
        changes = _ONE_ATTENDING_BLOCK if self._is_qwen else _ONE_SPARSE_BLOCK
        config = {key: value for key, value in family.config.items() if key != "indexer_types"} | changes
        model_type = family.model_type + "_text" * bool(family.wrapper)
        one_block = replace(family, model_type=model_type, config=config, wrapper=None, publish=None)
        self._rest = one_block.write(folder / "block").model
        size, generator = config["hidden_size"], torch.Generator().manual_seed(1)
        self._norms = torch.randn(2, size, generator=generator)
        self._projection = torch.randn(size, 2 * size, generator=generator) / size**0.5
        self._eps = self._rest.config.rms_norm_eps

        stored = load_file(folder / "block" / "model.safetensors")
        self.scope = "mtp." if self._is_qwen else f"model.layers.{family.config['num_hidden_layers']}."
        self.names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        if not self._is_qwen:
            self.names = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        own = (*self._norms, self._projection, self._rest.norm.weight.data)
        head = {f"{self.scope}{name}.weight": each for name, each in zip(self.names, own, strict=True)}
        for key, tensor in stored.items():
            if found := re.fullmatch(r".*layers\.0\.(.*)", key):
                head[self.scope + "layers.0." * self._is_qwen + found[1]] = tensor
        edit_weights(folder, lambda tensors: tensors | head)

    def _normed(self, x, weight):
        return x * (x.square().mean(-1, keepdim=True) + self._eps).rsqrt() * (weight + self._is_qwen)

    @torch.no_grad()
    def draft(self, tokens, count, vocabulary):
        """Greedy draft tokens, and the logits of each."""
        tokens, logits = list(tokens), []
        hidden = self.model.model(input_ids=torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        for _ in range(count):
            embedded = self.model.get_input_embeddings()(torch.tensor(tokens[1:]))
            joined = torch.cat(list(map(self._normed, (embedded, hidden), self._norms)), 1)
            own = self._rest(inputs_embeds=(joined @ self._projection.T)[None], use_cache=False)
            hidden = torch.cat([hidden, own.last_hidden_state[0, -1:]])
            logits.append(self.model.lm_head(hidden[-1]))
            tokens.append(int(logits[-1][:vocabulary].argmax()))
        return tokens[-count:], torch.stack(logits)


def write_agreeing_head(folder, name):
    """The blocks add little, so the last token mostly decides the next. The head passes that token on."""
    head = ReferenceHead(folder, name)
    embedding_norm, _, projection, norm = (f"{head.scope}{each}.weight" for each in head.names)

    def change(tensors):
        size = len(tensors[norm])
        tensors[embedding_norm] = torch.full((size,), float(not name.startswith("qwen")))
        tensors[projection] = torch.eye(size, 2 * size)
        (tensors[norm],) = (each for key, each in tensors.items() if key.endswith("model.norm.weight"))
        return {
            key: each / 24 if re.search("(o|out|down)_proj", key) else each for key, each in tensors.items()
        }

    return edit_weights(folder, change)
