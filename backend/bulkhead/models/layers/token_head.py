"""A classification head made of the output layer's rows for a few tokens, such as a reranker's no and yes."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bulkhead import files, values
from bulkhead.errors import InvalidArgument
from bulkhead.models.layers.context import LoadContext
from bulkhead.models.layers.pooled import Dense
from bulkhead.models.loader.readers import Columns, MatrixReader
from bulkhead.models.loader.weight_loader import Gemm, StoredSlice, WeightSlice
from bulkhead_kernels.operands import Encoding

_MAX_TOKENIZER_BYTES = 256 << 20


@dataclass(kw_only=True)
class TokenHead(Dense):
    """`module` is the output layer. With one output for two tokens, that is the second less the first."""

    tokens: tuple[str, ...]
    vocab_size: int
    tied_to: str | None
    """The embedding, which serves if the checkpoint has no output layer."""
    tokenizer: Path | None
    """Its `tokenizer.json`, which is read with the weights. None for random weights."""

    def load(self, context: LoadContext) -> None:
        weights = context.weights
        module = self.tied_to if self.tied_to and not weights.has(self.module) else self.module
        whole = WeightSlice.of_rows(module, (self.vocab_size, self.inputs), range(self.vocab_size))
        piece = WeightSlice.of_rows(module, (self.outputs, self.inputs), range(self.outputs))
        rows = _TokenRows(self, weights.open(whole).reader, weights.plain_encoding(torch.float32))
        self._gemm, self._bias = Gemm(weights.stack([[StoredSlice(piece, rows)]])), None

    def token_ids(self) -> list[int]:
        if self.tokenizer is None:
            return list(range(len(self.tokens)))
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(files.read_text(self.tokenizer, _MAX_TOKENIZER_BYTES))
        ids = []
        for token in self.tokens:
            if (found := tokenizer.token_to_id(token)) is None or found >= self.vocab_size:
                raise InvalidArgument(f"classifier_from_token has {values.show(token)}, which is not a token")
            ids.append(found)
        return ids


@dataclass
class _TokenRows(MatrixReader):
    head: TokenHead
    stored: MatrixReader
    encoding: Encoding

    @property
    def columns(self) -> Columns:
        return Columns(self.head.inputs)

    def read(self, rows: range) -> Tensor:
        stored, inputs = self.stored, self.head.inputs
        each = [stored.columns.expand(stored.read(range(at, at + 1)), inputs) for at in self.head.token_ids()]
        matrix = torch.cat(each).float()
        if len(matrix) > self.head.outputs:
            matrix = matrix[1:] - matrix[:1]
        return matrix[rows.start : rows.stop]
