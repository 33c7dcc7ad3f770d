"""An entry of the table of families."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.layers.pooled import OUTSIDE, ClassificationHead, Dense
from bulkhead.models.layers.vision.tower import Tower

DECODER_ENDINGS = "ForCausalLM|LMHeadModel|ForConditionalGeneration|ForSequenceClassification|(Text)?Model"
ENCODER_ENDINGS = "ForMaskedLM|ForPreTraining|ForSequenceClassification|Model"


def last_token_head(config: Config, size: int, labels: int) -> ClassificationHead:
    """transformers takes the padding token for padding, even where a tokenizer ends each text with it."""
    padding = config.size("pad_token_id", least=-1) if "pad_token_id" in config else None
    return ClassificationHead("lasttoken", (Dense(f"{OUTSIDE}score", size, labels, bias=False),), padding)


@dataclass(frozen=True)
class Family:
    stem: str
    """What the names of its classes in transformers start with, as a pattern."""
    describe: Callable[[Config], Description]
    section: str | None = None
    """Where `config.json` keeps the text model, if not at the top."""
    tower: Callable[[Config, Description], Tower] | None = None
    """Its vision tower, from the whole of `config.json` and the text model."""
    flat_too: bool = False
    """Older files have no `section`, and keep the text model at the top. Where a file has both, the
    section decides."""
    _: KW_ONLY
    endings: str = DECODER_ENDINGS
    """What the names of those classes may end with, as a pattern."""
    classifier: Callable[[Config, int, int], ClassificationHead] = last_token_head
    """The head of its `ForSequenceClassification` class, given the states' size and the number of labels."""
