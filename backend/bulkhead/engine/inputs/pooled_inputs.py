"""Tokenizes a text to embed, score or classify, and cuts it as the model's own pipeline does."""

from array import array

from bulkhead.engine.executors import LAST_TIER
from bulkhead.engine.inputs.packed_prompts import PackedPair, PackedPrompt, as_text, pack
from bulkhead.engine.inputs.preprocessor import InputPreprocessor, ProcessedInputs
from bulkhead.tasks import PoolingParams

_EMBED = PoolingParams()


def prepare_pooled(
    preprocessor: InputPreprocessor,
    prompt: PackedPrompt,
    params: PoolingParams = _EMBED,
    tier: int = LAST_TIER,
) -> ProcessedInputs:
    cut, length = params.truncate_prompt_tokens, preprocessor.max_model_len
    most, second_text = pooled_length(preprocessor, cut), 0
    if isinstance(prompt, PackedPair):
        first, second = (_pooled_text(preprocessor, text, length) for text in (prompt.first, prompt.second))
        joined, second_text = preprocessor.tokenizer_for("a pair").encode_pair(
            first, second, most or length, params.max_tokens_per_doc
        )
        prompt = pack(joined)
    elif isinstance(prompt, str | bytes):
        prompt = _pooled_text(preprocessor, as_text(prompt), most)
        if most:
            prompt = pack(preprocessor.tokenizer_for("a text prompt").encode_at_most(prompt, most))
    elif isinstance(prompt, array) and cut:
        prompt = prompt[:most]
    ids = preprocessor.token_ids(prompt, None, length, "shorten it", tier)
    positions = preprocessor.pooling.positions(ids)
    return ProcessedInputs(ids, 1, frozenset(), [], pooled_positions=positions, second_text=second_text)


def pooled_length(preprocessor: InputPreprocessor, cut: int | None = None) -> int | None:
    """What a text is cut to. None if one that is too long is refused."""
    most, length = preprocessor.pooling.max_tokens, preprocessor.max_model_len
    if preprocessor.pooling.always_cuts and preprocessor.tokenizer:
        most = min(most or preprocessor.tokenizer.max_length or length, length)
    if cut:
        return min(most or length, length, cut if cut > 0 else length)
    return most if most and most <= length else None


def _pooled_text(preprocessor: InputPreprocessor, text: str, most: int | None) -> str:
    text = text.lower() if preprocessor.pooling.lowercase else text
    # WordPiece drops blanks and makes one token of an unknown word, so no token bounds the characters.
    left = preprocessor.tokenizer_for("a text prompt").truncates_left
    return preprocessor.cutter.shorten(text, most, len(text), left) if most else text
