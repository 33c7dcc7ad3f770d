"""Has a request's grammar compiled, its images decoded and its prompt tokenized, on threads by cost."""

from dataclasses import replace

from msgspec import structs

from bulkhead.engine.executors import Executors, WorkKind, tier_for
from bulkhead.engine.inputs.images.decoder import ImageDecoder
from bulkhead.engine.inputs.images.preprocessor import DecodedImage
from bulkhead.engine.inputs.packed_prompts import SerializedChat, size_of
from bulkhead.engine.inputs.pooled_inputs import prepare_pooled
from bulkhead.engine.inputs.preprocessor import InputPreprocessor, ProcessedInputs
from bulkhead.engine.inputs.request_size import rules_source_bytes
from bulkhead.engine.inputs.tokenization import Tokenization
from bulkhead.engine.request import RequestState
from bulkhead.engine.structured_output import Constraint
from bulkhead.outputs import RequestOutput

# A byte of a grammar takes about so many times as long as a byte of text.
_GRAMMAR_WEIGHT = 4


class InputProcessor:
    def __init__(
        self, preprocessor: InputPreprocessor, executors: Executors, images: ImageDecoder | None
    ) -> None:
        self._preprocessor, self._executors, self._images = preprocessor, executors, images

    async def process(self, request: RequestState) -> ProcessedInputs:
        # The grammar comes first: admission control has allowed for its size, but not for a rendered chat's.
        constraints: list[Constraint] = []
        if size := rules_source_bytes(request.params):
            constraints = await self._executors.run(
                "grammar",
                tier_for(_GRAMMAR_WEIGHT * size),
                lambda tier: self._preprocessor.prepare_constraints(request.params, tier),
            )
        images = await self._decode_images(request)
        kind: WorkKind = "chat" if isinstance(request.prompt, SerializedChat) else "text"
        size = size_of(request.prompt) + len(request.params.allowed_token_ids or ())
        return await self._executors.run(
            kind, tier_for(size), lambda tier: self._tokenize(request, constraints, images, tier)
        )

    async def tokenize_only(self, request: RequestState, options: Tokenization) -> RequestOutput:
        images = await self._decode_images(request)
        kind: WorkKind = "chat" if isinstance(request.prompt, SerializedChat) else "text"
        sample = await self._executors.run(
            kind,
            tier_for(size_of(request.prompt)),
            lambda tier: self._preprocessor.prepare_tokenization(request.prompt, options, tier, images),
        )
        return RequestOutput(request.id, sample.token_ids, [sample], finished=True)

    async def _decode_images(self, request: RequestState) -> list[DecodedImage]:
        return await self._images.decode(request) if self._images and request.images else []

    def _tokenize(
        self, request: RequestState, constraints: list[Constraint], images: list[DecodedImage], tier: int
    ) -> ProcessedInputs:
        preprocessor = self._preprocessor
        if request.pooling:
            return prepare_pooled(preprocessor, request.prompt, request.pooling, tier)
        prompt, params, resumption = request.prompt, request.params, request.resumption
        # The prompt must come to the same tokens on any day, and for any length of the model.
        if resumption and isinstance(prompt, SerializedChat):
            prompt = replace(prompt, local_time=resumption.token.local_time.isoformat())
        if resumption and params.truncate_prompt_tokens == -1:
            params = structs.replace(params, truncate_prompt_tokens=resumption.token.kept_tokens)
        inputs = preprocessor.prepare_prompt(prompt, params, constraints, tier, images)
        request.params = preprocessor.compact(request.params)
        image_tokens = preprocessor.images.max_tokens if preprocessor.images and images else 0
        return resumption.bind(request.params, inputs, image_tokens) if resumption else inputs
