"""`/v1/models` for Anthropic's clients. The path is OpenAI's too, so a header tells them apart."""

from datetime import UTC, datetime

from bulkhead.gateway.fields import Body

HEADER = "anthropic-version"


def as_model(entry: Body) -> Body:
    """From OpenAI's entry."""
    return {
        "type": "model",
        "id": entry["id"],
        "display_name": entry["id"],
        "created_at": datetime.fromtimestamp(entry["created"], UTC),
        "lifecycle": "active",
        "max_input_tokens": entry["max_model_len"],
    }


def as_page(entries: list[Body]) -> Body:
    first, last = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
    return {"data": list(map(as_model, entries)), "has_more": False, "first_id": first, "last_id": last}
