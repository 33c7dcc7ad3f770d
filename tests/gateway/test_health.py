import pytest
from fastapi import Request

from bulkhead.client.cards import ModelCard
from bulkhead.gateway.api_errors import ApiError
from bulkhead.gateway.health import PlannedUnloads, check_operator


@pytest.mark.parametrize(
    ("seen", "excused"),
    [
        ({1: "ready", 2: "unloaded", 999: "unloaded"}, True),
        ({1: "unreachable", 2: "ready", 3: "unloaded"}, True),
        ({1: "unloaded", 2: "ready", 3: "unloaded"}, False),
        ({61: "ready", 62: "unloaded"}, False),
    ],
    ids=["gone", "a restart first", "loaded again", "never unloaded"],
)
def test_planned_unload_excuses_one_absence(seen, excused):
    unloads = PlannedUnloads()
    unloads.add("llm", 0)
    assert [unloads.excuses("llm", ModelCard(state), now) for now, state in seen.items()][-1] == excused
    assert not unloads.excuses("other", ModelCard("unloaded"), 1)


@pytest.mark.parametrize(
    ("key", "sent", "peer", "allowed"),
    [
        ("", b"", "127.0.0.1", True),
        ("", b"", "10.0.0.5", False),
        ("sesame", b"sesame", "10.0.0.5", True),
        ("sesame", b"\xe9", "127.0.0.1", False),
    ],
)
def test_only_an_operator_plans_an_unload(monkeypatch, key, sent, peer, allowed):
    monkeypatch.setenv("BULKHEAD_ADMIN_KEY", key)
    request = Request({"type": "http", "headers": [(b"admin-key", sent)], "client": (peer, 1)})
    if allowed:
        check_operator(request)
    else:
        with pytest.raises(ApiError, match="BULKHEAD_ADMIN_KEY"):
            check_operator(request)
