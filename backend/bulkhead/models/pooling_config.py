"""What follows a model's last layer when it embeds or classifies, from its files and the settings."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from msgspec import structs

from bulkhead import values
from bulkhead.errors import BulkheadError, InvalidArgument, Unsupported
from bulkhead.ipc.pooling import ClassifierSpec, HeadActivation, PoolingMode, PoolingSpec
from bulkhead.models.config import Config
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.description import Description
from bulkhead.models.layers.pooled import OUTSIDE, ClassificationHead, Dense, DenseActivation
from bulkhead.models.layers.token_head import TokenHead
from bulkhead.settings import Settings
from bulkhead.tasks import unsupported_task

_MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)
# Older files have a flag for each mode, and newer ones name it.
_MODE_OF_FLAG = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
# Classes of torch.nn, by the last part of their path. Nothing that a file names is imported.
_DENSE_ACTIVATIONS: Mapping[str, DenseActivation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_SCORE_ACTIVATIONS: Mapping[str, HeadActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
_MOST_LABELS, _LONGEST_LABEL = 1 << 16, 1000


class _Module(NamedTuple):
    """An entry of sentence-transformers' `modules.json`."""

    kind: str
    folder: str

    def file(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name


def with_pooling(
    model: Description,
    family_head: Callable[[int, int], ClassificationHead],
    whole: Config,
    configs: ConfigFiles,
    settings: Settings,
) -> Description:
    """`family_head` takes the states' size and the number of labels."""
    if not _has_classifier(whole):
        return _with_embedder(model, configs, settings)
    unused = rf"{model.unused}|(score|lm_head)\..*"
    headless = replace(model, generates=False, head=replace(model.head, tied=False), unused=unused)
    if not _wants_classifier(configs, settings):
        return _with_embedder(headless, configs, settings)
    if "classifier_from_token" in whole and not model.is_encoder:
        layer = _token_head(model, whole, configs, settings)
        head, labels = ClassificationHead("lasttoken", (layer,)), layer.tokens[-layer.outputs :]
    else:
        labels = _read_labels(whole)
        head = family_head(model.head.size, len(labels))
    return _with_classifier(headless, head, labels, whole, configs, settings)


def _token_head(model: Description, whole: Config, configs: ConfigFiles, settings: Settings) -> TokenHead:
    """vLLM's `hf_overrides` for a language model that was trained to answer yes or no."""
    tokens = whole.several("classifier_from_token", values.text(200))
    usual = "from_2_way_softmax" if whole.flag("is_original_qwen3_reranker", False) else None
    subtracts = whole.choice("method", {"from_2_way_softmax": True, "no_post_processing": False}, usual)
    if not (len(tokens) == 2 if subtracts else 0 < len(tokens) <= 64):
        raise whole.invalid("classifier_from_token", "two tokens" if subtracts else "from 1 to 64 tokens")
    if model.head.scale != 1 or model.head.soft_cap:
        raise whole.unsupported("classifier_from_token", "this model scales or caps its logits")
    return TokenHead(
        model.head.module,
        model.head.size,
        1 if subtracts else len(tokens),
        tokens=tokens,
        vocab_size=model.head.vocab_size,
        tied_to=model.embedding.module if model.head.tied else None,
        tokenizer=None if settings.load_format == "dummy" else configs.folder / "tokenizer.json",
    )


def _wants_classifier(configs: ConfigFiles, settings: Settings) -> bool:
    """sentence-transformers has made embedders of classifiers, and left their `architectures` as it was."""
    if settings.asked_task == "embed":
        return False
    try:
        return all(module.kind != "Pooling" for module in _modules(configs))
    except BulkheadError:
        return True


def _has_classifier(whole: Config) -> bool:
    names = whole.several("architectures", values.text(200))
    return any(name.endswith("ForSequenceClassification") for name in names)


def _read_labels(whole: Config) -> tuple[str, ...]:
    named = whole.section("id2label")
    count = whole.size("num_labels", len(list(named)) or 2, most=_MOST_LABELS)
    read = values.text(_LONGEST_LABEL)
    return tuple(
        read(named.label(key), str(named.get(key, "")) or f"LABEL_{key}") for key in map(str, range(count))
    )


def _with_classifier(
    model: Description,
    head: ClassificationHead,
    labels: tuple[str, ...],
    whole: Config,
    configs: ConfigFiles,
    settings: Settings,
) -> Description:
    asked = settings.pooler_config
    use_activation = not asked or asked.use_activation is not False
    classifier = ClassifierSpec(
        labels, _classify_activation(whole, len(labels)), _score_activation(whole, configs), use_activation
    )
    spec = PoolingSpec(
        mode=_asked_mode(settings) or head.mode,
        size=len(labels),
        classifier=classifier,
        always_cuts=True,
        skipped_token=head.skipped_token,
    )
    return replace(model, pooling=_with_text_rules(spec, configs, ""), pooled_layers=head.layers)


def _with_embedder(model: Description, configs: ConfigFiles, settings: Settings) -> Description:
    # These are the defaults of sentence-transformers for an encoder, and of vLLM for a decoder.
    spec = PoolingSpec(size=model.head.size)
    if model.is_encoder:
        spec = PoolingSpec(mode="mean", size=model.head.size, normalize=False, always_cuts=True)
    try:
        spec, layers = _follow_modules(spec, configs, settings)
        return replace(model, pooling=_with_asked(spec, settings), pooled_layers=layers)
    except BulkheadError as error:
        if not model.generates or settings.pooler_config:
            raise
        return replace(model, pooling=structs.replace(spec, refusal=error.reason))


def without_layers(storage: Description, size: int, configs: ConfigFiles, settings: Settings) -> PoolingSpec:
    """For the fallback, which runs nothing after the pooling."""
    model = _with_embedder(replace(storage, head=replace(storage.head, size=size)), configs, settings)
    if model.pooled_layers:
        return PoolingSpec(size=size, refusal="its Dense modules run only in a native family")
    return model.pooling


def check_task(model: Description, settings: Settings) -> list[str]:
    """Lines for the log. A model that generates loads whatever task is named, as stored settings need."""
    asked, tasks = settings.asked_task, model.pooling.tasks(model.generates)
    if asked == "auto" or asked == "pooling" or asked in tasks or (asked == "score" and "classify" in tasks):
        return []
    reason = f"the settings ask for the task {asked}, and {unsupported_task(asked, tasks).reason}"
    if not model.generates:
        raise Unsupported(f"{reason}. Remove task, runner and convert")
    return [reason]


def _follow_modules(
    spec: PoolingSpec, configs: ConfigFiles, settings: Settings
) -> tuple[PoolingSpec, tuple[Dense, ...]]:
    if not (modules := _modules(configs)):
        return spec, ()
    for module in modules:
        if module.kind not in ("Transformer", "Pooling", "Dense", "Normalize"):
            raise Unsupported(f"modules.json has a {values.show(module.kind)} module, which is not supported")
    kinds = [module.kind for module in modules]
    if "Pooling" not in kinds:
        raise Unsupported("modules.json has no Pooling module")
    if "Dense" in kinds[: kinds.index("Pooling")] or "Normalize" in kinds[:-1]:
        raise Unsupported("modules.json must have its modules in the order Pooling, Dense, Normalize")
    mode = _asked_mode(settings) or _mode(configs.load(modules[kinds.index("Pooling")].file("config.json")))
    layers, size = [], spec.size
    for module in modules:
        if module.kind == "Dense":
            layers.append(_dense(configs.load(module.file("config.json")), module.folder, size))
            size = layers[-1].outputs
    spec = structs.replace(spec, mode=mode, size=size, normalize="Normalize" in kinds, is_declared=True)
    return _with_text_rules(spec, configs, modules[0].file("") * (kinds[0] == "Transformer")), tuple(layers)


def _modules(configs: ConfigFiles) -> list[_Module]:
    listed = configs.read("modules.json") if "modules.json" in configs else []
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise Unsupported("modules.json is not a list of modules")
    modules = [_Module(str(m.get("type")).rpartition(".")[2], str(m.get("path") or "")) for m in listed]
    for module in modules:
        if module.folder.startswith("/") or ".." in module.folder.split("/"):
            raise Unsupported(f"modules.json names {values.show(module.folder)}, outside the checkpoint")
    return modules


def _mode(config: Config) -> PoolingMode:
    flags = [key.removeprefix("pooling_mode_") for key in config if "_mode_" in key and config.get(key)]
    modes: list[Any] = [_MODE_OF_FLAG.get(flag, flag) for flag in flags]
    if named := config.get("pooling_mode"):
        modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or modes[0] not in _MODES:
        asked = " and ".join(map(values.show, modes[:6])) or "none"
        raise Unsupported(f"its pooling mode is {asked}, and one of {', '.join(_MODES)} is needed")
    return _MODES[_MODES.index(modes[0])]


def _dense(config: Config, folder: str, inputs: int) -> Dense:
    config.only("in_features", inputs, because=f"the module before it gives {inputs:,} numbers")
    config.only("use_residual", False)
    config.only("module_input_name", "sentence_embedding")
    config.only("module_output_name", "sentence_embedding")
    name = _torch_class(config, "activation_function") or "Tanh"
    if name not in _DENSE_ACTIVATIONS:
        raise config.unsupported("activation_function", f"what works: {', '.join(_DENSE_ACTIVATIONS)}")
    outputs, bias = config.size("out_features"), config.flag("bias", True)
    return Dense(f"{OUTSIDE}{folder}/linear", inputs, outputs, bias, _DENSE_ACTIVATIONS[name], folder=folder)


def _torch_class(config: Config, key: str) -> str | None:
    """sentence-transformers too takes its default in place of a class that is not torch's."""
    path = config.get(key)
    return path.rpartition(".")[2] if isinstance(path, str) and path.startswith("torch.") else None


def _with_text_rules(spec: PoolingSpec, configs: ConfigFiles, prefix: str) -> PoolingSpec:
    if (name := f"{prefix}sentence_bert_config.json") not in configs:
        return spec
    rules, most = configs.load(name), None
    if "max_seq_length" in rules:
        # A tokenizer with no limit gives it as 1e30.
        most = min(rules.size("max_seq_length", most=10**40), values.INT32_MAX)
    return structs.replace(spec, max_tokens=most, lowercase=rules.flag("do_lower_case", False))


def _asked_mode(settings: Settings) -> PoolingMode | None:
    asked = settings.pooler_config and settings.pooler_config.pooling_type
    return "lasttoken" if asked == "last" else asked or None


def _with_asked(spec: PoolingSpec, settings: Settings) -> PoolingSpec:
    if not (asked := settings.pooler_config):
        return spec
    if (asked.dimensions or 0) > spec.size:
        raise InvalidArgument(
            f"pooler_config.dimensions is {asked.dimensions:,}, and the embeddings have {spec.size:,}"
        )
    # To vLLM, normalizing is an embedding's activation.
    normalize = next(
        flag for flag in (asked.normalize, asked.use_activation, spec.normalize) if flag is not None
    )
    mode = _asked_mode(settings) or spec.mode
    return structs.replace(spec, mode=mode, normalize=normalize, dimensions=asked.dimensions)


def _classify_activation(whole: Config, labels: int) -> HeadActivation:
    """As in transformers' pipeline."""
    problem = whole.get("problem_type")
    if problem == "regression":
        return "identity"
    return "sigmoid" if labels == 1 or problem == "multi_label_classification" else "softmax"


def _score_activation(whole: Config, configs: ConfigFiles) -> HeadActivation:
    """As in sentence-transformers' `CrossEncoder`, whose versions have kept it in three places."""
    places = [
        (whole.section("sentence_transformers"), "activation_fn"),
        (whole, "sbert_ce_default_activation_function"),
    ]
    if "config_sentence_transformers.json" in configs:
        places.insert(0, (configs.load("config_sentence_transformers.json"), "activation_fn"))
    for config, key in places:
        if name := _torch_class(config, key):
            if name not in _SCORE_ACTIVATIONS:
                raise config.unsupported(key, f"what works: {', '.join(_SCORE_ACTIVATIONS)}")
            return _SCORE_ACTIVATIONS[name]
    return "sigmoid"
