"""Text as Triton's logs and errors take it."""


def to_triton_text(text: str) -> str:
    """Triton takes C strings in UTF-8, and the stub's paths hold their accents as surrogates."""
    try:
        data = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        data = text.encode(errors="backslashreplace")
    return data.decode(errors="replace").replace("\0", "\\0")
