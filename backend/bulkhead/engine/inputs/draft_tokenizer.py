"""Whether a draft model means the same tokens by its ids as the model does."""

from bulkhead import hub, values
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.errors import InvalidArgument, NotFound
from bulkhead.settings import Settings


def tokenizer_if_any(settings: Settings) -> Tokenizer | None:
    try:
        folder = hub.fetch_tokenizer(settings)
    except NotFound:
        return None
    return Tokenizer.load(folder) if folder else None


def check_token_ids(tokenizer: Tokenizer, draft: Settings) -> None:
    """Added tokens may differ, as they do between a family's releases: that costs only a few drafts."""
    if not (other := tokenizer_if_any(draft)):
        return
    ids = [
        at
        for at in range(min(tokenizer.size, other.size))
        if at not in tokenizer.added and at not in other.added
    ]
    for token, ours, theirs in zip(ids, tokenizer.names(ids), other.names(ids), strict=True):
        if ours != theirs:
            raise InvalidArgument(
                f"the draft model {draft.model} has other token ids: {token} is {values.show(theirs)} there "
                f"and {values.show(ours)} in the model; name one with the model's tokenizer"
            )
