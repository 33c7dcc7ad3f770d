"""Lets requests have their images decoded while there is memory for the pixels. For the engine loop only.

A small file can make many megabytes of tiles, and a request keeps them to its end. So a burst waits as files,
which the queue has counted, and is not refused halfway for what its pixels turn out to take.
"""

import asyncio
from functools import partial

from bulkhead import limits
from bulkhead.engine.executors import Executors
from bulkhead.engine.inputs.admission import AdmissionControl
from bulkhead.engine.inputs.images.packed import image_name
from bulkhead.engine.inputs.images.preprocessor import DecodedImage, ImagePreprocessor
from bulkhead.engine.request import RequestState
from bulkhead.errors import InvalidArgument

_SMALL_FILES_BYTES = 512 << 10
_REQUESTS_AT_ONCE = 2
"""Of those with small files, and of the others. These alone can take the pixels past their budget."""


class ImageDecoder:
    def __init__(
        self,
        preprocessor: ImagePreprocessor,
        executors: Executors,
        admission: AdmissionControl,
        max_model_len: int,
    ) -> None:
        self._preprocessor, self._executors, self._admission = preprocessor, executors, admission
        self._max_model_len = max_model_len
        self._turns = [asyncio.Semaphore(_REQUESTS_AT_ONCE) for _ in range(2)]
        self._freed = asyncio.Event()

    async def decode(self, request: RequestState) -> list[DecodedImage]:
        files, salt, images = request.images, request.params.cache_salt, []
        async with self._turns[sum(len(file.data) for file in files) > _SMALL_FILES_BYTES]:
            while not self._admission.has_room_for_pixels:
                self._freed.clear()
                await self._freed.wait()
            for index, file in enumerate(files):
                work = partial(self._preprocessor.decode, image_name(index, len(files)), file, salt)
                images.append(await self._executors.run("image", len(file.data) > _SMALL_FILES_BYTES, work))
                self._admission.add_pixels(request, images[-1].num_bytes)
                self._check(images, counts_only=request.tokenization is not None)
        request.images = []
        return images

    def note_end(self) -> None:
        """A request has left admission control."""
        self._freed.set()

    def _check(self, images: list[DecodedImage], counts_only: bool) -> None:
        if not counts_only and sum(image.num_tokens for image in images) >= self._max_model_len:
            raise InvalidArgument(
                f"the images alone have more than the {self._max_model_len:,} tokens that this model takes; "
                "send fewer"
            )
        if sum(image.num_bytes for image in images) > limits.MAX_REQUEST_TILE_BYTES:
            raise InvalidArgument(
                f"the resized images pass the limit of {limits.MAX_REQUEST_TILE_BYTES:,} bytes; send fewer"
            )
