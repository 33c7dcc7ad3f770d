"""Small random encoders and classifiers, written by transformers, and what it makes of them."""

import json
from pathlib import Path

import torch
import transformers

from tests.checkpoints import FAMILIES, TOKENS, randomize, write_tokenizer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_SIZES = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 6, "intermediate_size": 104}
_SIZES |= {"max_position_embeddings": 64}
ENCODERS = {
    "bert": _SIZES,
    "roberta": _SIZES | {"pad_token_id": 1, "type_vocab_size": 1},
    "xlm-roberta": _SIZES | {"pad_token_id": 1, "layer_norm_eps": 1e-5},
    "camembert": _SIZES | {"pad_token_id": 1},
    "modernbert": _SIZES
    | {"num_hidden_layers": 4, "local_attention": 8, "cls_token_id": 256, "sep_token_id": 257},
}


def reference():
    """It takes seconds to import, and every process of a parallel run collects every test."""
    import sentence_transformers

    return sentence_transformers


def write_model(folder, family, kind="AutoModel", **config):
    """Gives transformers' model."""
    config = transformers.AutoConfig.for_model(family, **TOKENS | (ENCODERS | FAMILIES)[family] | config)
    model = getattr(transformers, kind).from_config(config, attn_implementation="eager")
    randomize(model)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    # sentence-transformers would render each text with it.
    Path(folder, "chat_template.jinja").unlink()
    return model.eval()


def write_classifier(folder, family, **config):
    return write_model(folder, family, "AutoModelForSequenceClassification", **config)


def write_json(path, value):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(value))


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    write_json(path, json.loads(path.read_text()) | changes)


def write_modules(folder, pooling, *later, **rules):
    """sentence-transformers' files, as its older versions wrote them."""
    paths = ["", *(f"{at}_{kind}" for at, kind in enumerate(["Pooling", *later], 1))]
    kinds = zip(paths, ["Transformer", "Pooling", *later], strict=True)
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling" / "config.json", pooling)
    write_json(folder / "sentence_bert_config.json", rules)


@torch.no_grad()
def outputs_of(model, texts, second_texts=None):
    """Of each text alone."""
    found = []
    for index, ids in enumerate(texts):
        inputs = {"input_ids": torch.tensor([ids])}
        if second := (second_texts or {}).get(index):
            inputs["token_type_ids"] = (torch.arange(len(ids)) >= second).long()[None]
        found.append(model(**inputs))
    return found
