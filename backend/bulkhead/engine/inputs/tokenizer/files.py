"""A tokenizer from the files that transformers writes, with the `tokenizers` library alone."""

import os
from hashlib import sha256
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from bulkhead.engine.inputs.tokenizer import sentencepiece, tiktoken
from bulkhead.errors import BulkheadError, InvalidArgument, NotFound, Unsupported
from bulkhead.files import path_text, read_bytes, read_object, read_text, to_path
from bulkhead.values import show

_END_OF_TEXT = "<|endoftext|>"
# What each of transformers' classes assumes where tokenizer_config.json is silent.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "GPT2": {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT},
    "Qwen2": {"eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT},
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Bert": {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
_CLASS_OF_MODEL = {"gpt2": "GPT2", "opt": "GPT2", "qwen": "Qwen2", "gemma": "Gemma", "bert": "Bert"}
# The classes for which transformers 4 lets add_bos_token override tokenizer.json.
_FOLLOW_ADD_BOS = ("Llama", "CodeLlama", "Gemma", "Cohere", "GPTNeoX")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "vocab.txt")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MAX_VOCABULARY_BYTES = 256 << 20


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = to_path(folder)
        config = read_object(self.folder / "tokenizer_config.json", optional=True)
        if "added_tokens_decoder" not in config:
            config |= read_object(self.folder / "special_tokens_map.json", optional=True)
        self._kind = self._class_name(config)
        self.config = _CLASS_DEFAULTS.get(self._kind, {}) | config
        self.named_tokens: dict[str, str] = {}
        """`bos_token` and its like, as a chat template sees them."""
        self.single_start: int | None = None
        """A start token that is added only to a text that does not begin with it."""
        self._file = next(filter(self._has, _VOCABULARY_FILES), None)
        try:
            self.backend = self._build()
        except BulkheadError:
            raise
        except Exception as error:  # The library raises plain exceptions.
            detail = str(error).partition("\n")[0][:200]
            raise InvalidArgument(
                f"{path_text(self.folder)}: {self._file} and tokenizer_config.json do not make a tokenizer "
                f"({detail}); fetch them again"
            ) from None
        names = [self._file or "", *["merges.txt"] * (self._file == "vocab.json")]
        contents = (read_bytes(self.folder / name, _MAX_VOCABULARY_BYTES) for name in names)
        self.vocabulary_digest = sha256(b"".join(contents)).digest()

    def _has(self, name: str) -> bool:
        return os.path.exists(self.folder / name)

    def _class_name(self, config: dict[str, Any]) -> str:
        if name := config.get("tokenizer_class"):
            return str(name).removesuffix("Fast").removesuffix("Tokenizer")
        family = str(read_object(self.folder / "config.json", optional=True).get("model_type"))
        usual = "Llama" if self._has("tokenizer.model") else "" if self._has("tokenizer.json") else "GPT2"
        return next((kind for start, kind in _CLASS_OF_MODEL.items() if family.startswith(start)), usual)

    def _build(self) -> tokenizers.Tokenizer:
        if self._file is None:
            raise NotFound(f"{path_text(self.folder)} has no tokenizer.json, tokenizer.model or vocab.json")
        path = self.folder / self._file
        if self._file == "tokenizer.json":
            backend = tokenizers.Tokenizer.from_str(read_text(path, _MAX_VOCABULARY_BYTES))
        elif self._file == "tokenizer.model":
            backend = sentencepiece.convert(path, self.config)
        elif self._file == "tiktoken.model":
            # The file does not say how a text is split before the merges, and only Kimi's way is known.
            self._require_class("TikToken")
            backend = tiktoken.convert(path, self.config)
        elif self._file == "vocab.txt":
            backend = self._from_word_pieces(path)
        else:
            backend = self._from_merges(path)
        if not backend.get_vocab_size():
            raise ValueError("it has no tokens")
        backend.no_padding()
        backend.no_truncation()
        self._add_tokens(backend)
        backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        if self._file == "vocab.txt":
            sep, cls = (
                (self.named_tokens[key], backend.encode(self.named_tokens[key]).ids[0])
                for key in ("sep_token", "cls_token")
            )
            backend.post_processor = processors.BertProcessing(sep, cls)
        elif self._file != "tokenizer.json":
            start = self.config.get("add_bos_token", self._file == "tokenizer.model")
            self._frame(backend, bos=start, eos=self.config.get("add_eos_token"))
        elif self._lacks_start(backend):
            self._frame(backend, bos=True)
            self.single_start = backend.token_to_id(self.named_tokens["bos_token"])
        return backend

    def _require_class(self, *kinds: str) -> None:
        if self._kind not in kinds:
            raise Unsupported(
                f"{path_text(self.folder)}: the tokenizer class {show(self.config.get('tokenizer_class'))} "
                "needs a tokenizer.json; save the tokenizer with transformers to get one"
            )

    def _from_word_pieces(self, path: Path) -> tokenizers.Tokenizer:
        self._require_class("Bert")
        # Not `splitlines`: Chinese vocabularies have the line separator U+2028 as a token.
        lines = read_text(path, _MAX_VOCABULARY_BYTES).removesuffix("\n").split("\n")
        vocabulary = {line.removesuffix("\r"): token for token, line in enumerate(lines)}
        unknown = _added_token(self.config["unk_token"]).content
        backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=self.config.get("tokenize_chinese_chars", True),
            strip_accents=self.config.get("strip_accents"),
            lowercase=self.config.get("do_lower_case", True),
        )
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        return backend

    def _from_merges(self, path: Path) -> tokenizers.Tokenizer:
        self._require_class("GPT2", "Qwen2")
        lines = read_text(self.folder / "merges.txt").splitlines()
        merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
        backend = tokenizers.Tokenizer(models.BPE(read_object(path), merges))
        backend.decoder = decoders.ByteLevel()
        to_bytes = pre_tokenizers.ByteLevel(
            add_prefix_space=bool(self.config.get("add_prefix_space")), use_regex=self._kind == "GPT2"
        )
        backend.pre_tokenizer = to_bytes
        if self._kind == "Qwen2":
            backend.normalizer = normalizers.NFC()
            words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        return backend

    def _add_tokens(self, backend: tokenizers.Tokenizer) -> None:
        """Tokens that only the configuration lists. The library numbers them in the order given."""
        listed = self.config.get("added_tokens_decoder")
        if listed is None:
            older = read_object(self.folder / "added_tokens.json", optional=True)
            taken = backend.get_added_tokens_decoder()
            listed = {token: {"content": text} for text, token in older.items() if token not in taken}
        backend.add_tokens([_added_token(listed[token]) for token in sorted(listed, key=int)])

        extra = self.config.get("extra_special_tokens") or self.config.get("additional_special_tokens") or []
        named = self.config | (extra if isinstance(extra, dict) else {})
        named = {k: v for k, v in named.items() if k.endswith("_token") and v and isinstance(v, str | dict)}
        self.named_tokens = {key: _added_token(entry).content for key, entry in named.items()}
        present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        for entry in [*named.values(), *(extra if isinstance(extra, list) else ())]:
            token = _added_token(entry, special=True)
            if token.content not in present or "added_tokens_decoder" not in self.config:
                backend.add_special_tokens([present.get(token.content, token)])

    def _lacks_start(self, backend: tokenizers.Tokenizer) -> bool:
        """Some makers left the start token out of tokenizer.json, since transformers 4 put it in."""
        asked = self.config.get("add_bos_token") and "bos_token" in self.named_tokens
        return bool(asked) and self._kind in _FOLLOW_ADD_BOS and not backend.num_special_tokens_to_add(False)

    def _frame(self, backend: tokenizers.Tokenizer, **wanted: object) -> None:
        """Have a text begin with `bos` and end with `eos`, if wanted and if there are such tokens."""
        ends = {
            end: self.named_tokens[f"{end}_token"]
            for end in wanted
            if wanted[end] and f"{end}_token" in self.named_tokens
        }
        backend.post_processor = processors.TemplateProcessing(
            single=[part for part in ("bos", "$A", "eos") if part == "$A" or part in ends],
            special_tokens=[
                {"id": end, "ids": [backend.token_to_id(text)], "tokens": [text]}
                for end, text in ends.items()
            ],
        )


def _added_token(entry: str | dict[str, Any], **flags: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **flags)
    return AddedToken(
        entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry} | flags
    )
