"""Finds a checkpoint's family, or else the fallback, and applies the rules that hold for all."""

import re
from dataclasses import replace
from functools import partial

from msgspec import structs

from bulkhead import values
from bulkhead.errors import BulkheadError, Unsupported
from bulkhead.models import pooling_config
from bulkhead.models.config import Config
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.decoder_loader import DecoderDefinition
from bulkhead.models.description import Description, check_split
from bulkhead.models.drafted import DraftedDefinition, blaming_the_draft_model
from bulkhead.models.fallback import library
from bulkhead.models.families import FAMILIES, Family
from bulkhead.models.layers.attention import Attention
from bulkhead.models.layers.embedding import Embedding
from bulkhead.models.layers.head import LMHead
from bulkhead.models.layers.rope import Rope
from bulkhead.models.layers.vision.tower import Tower
from bulkhead.models.protocol import ModelDefinition, Tick
from bulkhead.models.quantization_config import with_quantization
from bulkhead.settings import Settings

_DTYPES = {name: name for name in ("float32", "float16", "bfloat16")} | {"float64": "float32"}
# Keys that change any model's results, and the values with which they do not. A family may read them.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
    "per_layer_config": ({},),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
}
# Keys of training, of tokenizers, of generation and of bookkeeping, none of which bears on the logits.
_IRRELEVANT = re.compile(
    r"""_.* | .*(_token_id|_pdrop|dropout|_version|_fixed) | summary_.* | id2label | label2id
    | problem_type | finetuning_task | num_labels | sentence_transformers
    | sbert_ce_default_activation_function | .*_dropout_prob
    | output_(attentions|hidden_states|past|router_logits) | router_(aux_loss_coef|jitter_noise)
    | initializer_range | init_std
    | use_cache | cache_implementation | pretraining_tp | layerdrop | n_ctx | task_specific_params | prefix
    | model_type | architectures | (torch_)?dtype | is_llama_config | transformers\.js_config | return_dict
    | gradient_checkpointing | chunk_size_feed_forward | auto_map | quantization_config | compression_config
    | (max|min)_length | do_sample | early_stopping | num_(beams|beam_groups|return_sequences) | temperature
    | top_[kp] | typical_p | (diversity|length|repetition)_penalty | (encoder_)?no_repeat_ngram_size
    | output_scores | remove_invalid_values | return_dict_in_generate | is_decoder | tf_legacy_loss
    | tie_encoder_decoder | torchscript | use_bfloat16""",
    re.VERBOSE,
)


def open_model(configs: ConfigFiles, settings: Settings, tick: Tick = lambda: None) -> ModelDefinition:
    """Reads no weights, so that what cannot be served is refused before they are fetched."""
    model, speculation = _open_alone(configs, settings, tick), settings.speculative_config
    if not speculation or speculation.method == "ngram":
        return model
    if settings.pipeline_parallel_size > 1:
        raise Unsupported(
            f"speculation by {speculation.method} does not work in a pipeline; use ngram, or set "
            "pipeline_parallel_size to 1"
        )
    if configs.draft and (draft := settings.draft):
        with blaming_the_draft_model():
            drafter, in_int8 = _open_alone(configs.draft, draft, tick), None
            # Rounding a draft model changes no output and hardly any draft, and halves the bytes to read.
            if drafter.implementation == "native" and draft.dtype == "auto" and not draft.quantization:
                in_int8 = _open_alone(configs.draft, structs.replace(draft, quantization="int8"), tick)
        return DraftedDefinition(model, drafter, in_int8)
    if speculation.method == "mtp":
        if model.implementation != "native" or not (head := describe(configs, settings).mtp):
            raise Unsupported(
                "speculative_config asks for mtp, but this model has no such head that is supported; what "
                "works: those of Qwen3.5, Qwen3-Next, DeepSeek V3 and GLM-4.5 and later, run natively. Use "
                "draft_model or ngram"
            )
        return DraftedDefinition(model, head)
    return model


def _open_alone(configs: ConfigFiles, settings: Settings, tick: Tick) -> ModelDefinition:
    try:
        native = describe(configs, settings)
    except BulkheadError as refusal:
        # Under auto, a family that finds the configuration broken has the last word.
        may_fall_back = settings.model_impl == "auto" and isinstance(refusal, Unsupported)
        if not may_fall_back and settings.model_impl != "transformers":
            raise
        try:
            return _open_fallback(configs, settings, tick, refusal.reason)
        except BulkheadError as error:
            if error.reason == refusal.reason:
                raise refusal from None
            # The list of what works is long, and would hide the second reason.
            reason, _, working = refusal.reason.partition("; what works:")
            rest = working and f". Natively, what works:{working}"
            raise type(refusal)(
                f"{reason}. Nor can it run through transformers: {error.reason}{rest}"
            ) from error
    if settings.model_impl == "transformers":
        try:
            return _open_fallback(configs, settings, tick)
        except BulkheadError as error:
            # Stored settings may hold this value for any model that a family serves.
            note = f"the model runs natively although model_impl is transformers, because {error.reason}"
            native = replace(native, notes=(note, *native.notes))
    return DecoderDefinition(native, configs.folder, settings)


def _open_fallback(
    configs: ConfigFiles, settings: Settings, tick: Tick, refusal: str = ""
) -> ModelDefinition:
    """`refusal` is why no family serves the model."""
    whole = configs.model_config(settings)
    text = whole.section("text_config") if "text_config" in whole else whole
    with library.importing(tick):
        from bulkhead.models.fallback.architecture import find_architecture
        from bulkhead.models.fallback.definition import FallbackDefinition
        from bulkhead.models.fallback.rope import follow_rope_changes, unknown_rope_keys

        architecture = find_architecture(whole, configs.model_entries(settings))
        follow_rope_changes(architecture, settings.config_changes)
        ignored = [key for key in text if key in text and not architecture.reads(key)]
        labels = {key: text.label(key) for key in ignored} | unknown_rope_keys(architecture, text)
        for key, label in labels.items():
            if f"{label} " in refusal:
                raise Unsupported(f"its code would ignore {key}")
        notes = _unread_notes(ignored)
        if refusal and whole.get("model_type") in FAMILIES:
            notes.append(f"its family does not serve it, because {refusal}")
        storage = Description(
            embedding=Embedding(vocab_size=0, size=0),
            layers=(),
            final_layers=(),
            head=LMHead(vocab_size=0, size=0),
            hidden_size=0,
            max_model_len=0,
            prefixes=("",),
            notes=tuple(notes),
        )
        storage = with_quantization(storage, whole, configs, settings)
        storage = replace(storage, dtype=_dtype(storage, whole, text, settings))
        if settings.tensor_parallel_size * settings.pipeline_parallel_size > 1:
            raise Unsupported(
                "the fallback runs on one rank only; set tensor_parallel_size and pipeline_parallel_size to 1"
            )
        definition = FallbackDefinition(architecture, storage, configs.folder, settings, tick)
        definition.pooling = pooling_config.without_layers(
            storage, definition.sizes.hidden_size, configs, settings
        )
        return definition


def describe(configs: ConfigFiles, settings: Settings) -> Description:
    whole = configs.model_config(settings)
    family = _family(whole)
    is_flat = not family.section or (family.flat_too and family.section not in whole)
    config = whole if is_flat else whole.section(str(family.section))
    model = _with_tower(family.describe(config), family, whole, settings)
    for key in config.unread():
        if key in _NEUTRAL:
            config.only(key, *_NEUTRAL[key])

    model = with_quantization(model, whole, configs, settings)
    notes = list(model.notes)
    if not is_flat:
        # transformers 5 goes by the top level and 4 by the section. Either may have stored a head.
        if "tie_word_embeddings" not in config:
            model = replace(model, head=replace(model.head, tied=whole.flag("tie_word_embeddings", False)))
        if whole.flag("tie_word_embeddings", False) and not model.head.tied:
            notes.append(
                f"config.json ties the head and its {family.section} does not, so a stored head is needed; "
                "if there is none, set tie_word_embeddings to true in both places"
            )
        tied = model.head.tied and (family.flat_too or whole.flag("tie_word_embeddings", True))
        model = replace(model, head=replace(model.head, tied=tied))
    model = pooling_config.with_pooling(model, partial(family.classifier, config), whole, configs, settings)
    notes += pooling_config.check_task(model, settings)
    if settings.disable_sliding_window:
        windows = [layer.window for layer in model.find(Attention) if layer.window]
        model = replace(model, max_model_len=min([model.max_model_len, *windows]))
    dtype = _dtype(model, whole, config, settings)
    if dtype == "float16" and model.overflows_float16:
        if settings.dtype == "auto":
            dtype = "bfloat16"
        else:
            notes.append("on a GPU this family's activations can overflow float16; prefer bfloat16")
    notes += _longrope_notes(model, settings) + _unread_notes(config.unread())
    return replace(model, dtype=dtype, notes=tuple(notes))


def _with_tower(model: Description, family: Family, whole: Config, settings: Settings) -> Description:
    """A tower that cannot be served never costs a model its text."""
    if not family.tower or "vision_config" not in whole or not settings.takes_images:
        return model
    try:
        tower = family.tower(whole, model)
        check_split(tower.layers(), settings.tensor_parallel_size)
    except BulkheadError as error:
        return model.without_tower(error)
    if not tower.tile_size:
        tower = replace(tower, max_tile_tokens=_largest_tile(tower, model.max_model_len, settings))
    return replace(model, tower=tower)


def _largest_tile(tower: Tower, max_model_len: int, settings: Settings) -> int:
    """A GPU keeps memory for it."""
    most = min(tower.max_tile_tokens, settings.max_model_len or max_model_len)
    max_pixels = (settings.mm_processor_kwargs or {}).get("max_pixels")
    if tower.processor != "qwen2_vl" or not isinstance(max_pixels, int):
        return most
    # Sides are rounded to whole tokens, so a small or a narrow picture can come out larger than that.
    return min(most, max(2 * max_pixels // (tower.patch_size * tower.merge_size) ** 2, 256))


def _family(config: Config) -> Family:
    family = config.choice("model_type", FAMILIES)
    for name in config.several("architectures", values.text(200)):
        if not re.fullmatch(f"{family.stem}({family.endings})", name, re.IGNORECASE):
            raise Unsupported(
                f"{config.label('architectures')} names {values.show(name)}, which is not supported; "
                f"what works: the language models, classifiers and base models of {', '.join(FAMILIES)}"
            )
    return family


def _dtype(model: Description, whole: Config, text: Config, settings: Settings) -> str:
    """The setting wins over the top level of `config.json`, and that over the text model's section."""
    if settings.dtype != "auto":
        return settings.dtype
    # gpt-oss names no type. Nobody quantizes weights in order to compute in float32.
    dtype = "bfloat16" if model.stored_scheme else "float32"
    for config in (text, whole):
        dtype = config.choice(config.spelling("dtype", "torch_dtype"), _DTYPES, dtype)
    return dtype


def _longrope_notes(model: Description, settings: Settings) -> list[str]:
    rope = next(model.find(Rope), None)
    if rope and rope.short and (settings.max_model_len or model.max_model_len) > rope.short.reach:
        return [
            "LongRoPE's long factors apply to every sequence; for the short ones, set max_model_len to "
            f"{rope.short.reach} or less"
        ]
    return []


def _unread_notes(keys: list[str]) -> list[str]:
    unread = [values.show(key) for key in keys if not _IRRELEVANT.fullmatch(key)]
    if not unread:
        return []
    listed = ", ".join(unread[:20]) + (f" and {len(unread) - 20:,} more" if len(unread) > 20 else "")
    return [f"config.json has keys that this family does not define, and they have no effect: {listed}"]
