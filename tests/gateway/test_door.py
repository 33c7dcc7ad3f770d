"""The bounds that are too wide to reach through a real server."""

import asyncio
import json

import pytest

from bulkhead.gateway import door


class Caller:
    def __init__(self, entrance, body=b"", whole=True):
        self.sent, self._inbox = [], asyncio.Queue()
        self._inbox.put_nowait({"type": "http.request", "body": body, "more_body": not whole})
        scope = {"type": "http", "path": "/v1/completions", "headers": []}
        self.task = asyncio.create_task(entrance(scope, self._inbox.get, self._send))

    async def _send(self, message):
        self.sent.append(message)

    async def refusal(self):
        await self.task
        return self.sent[0]["status"], json.loads(self.sent[1]["body"])["error"]["message"]


async def for_ever(scope, receive, send):
    await asyncio.Event().wait()


@pytest.mark.parametrize(("bound", "value"), [("MAX_OPEN_REQUESTS", 1), ("MAX_HELD_BYTES", 15)])
def test_full_gateway_is_429_until_a_request_ends(monkeypatch, bound, value):
    monkeypatch.setattr(door, bound, value)

    async def run():
        entrance = door.Door(for_ever, None)
        first, second = Caller(entrance, b"0123456789"), Caller(entrance, b"0123456789")
        assert (await second.refusal())[0] == 429
        first.task.cancel()
        await asyncio.wait([first.task])
        third = Caller(entrance, b"0123456789")
        await asyncio.sleep(0)
        assert len(entrance.visits) == 1 and not third.sent

    asyncio.run(run())


@pytest.mark.parametrize(("bound", "whole", "status"), [("BODY", False, 408), ("REQUEST", True, 504)])
def test_no_request_waits_for_ever(monkeypatch, bound, whole, status):
    monkeypatch.setattr(door, f"{bound}_TIMEOUT_S", 0.01)

    async def run():
        return await Caller(door.Door(for_ever, None), whole=whole).refusal()

    assert asyncio.run(run())[0] == status


def test_unforeseen_error_is_500_and_its_text_is_not_logged(caplog):
    async def broken(scope, receive, send):
        raise KeyError(bytes(scope["visit"].body))

    async def run():
        return await Caller(door.Door(broken, None), b"a secret").refusal()

    assert asyncio.run(run()) == (500, "the gateway failed with KeyError; see its log")
    assert "in broken" in caplog.text and "a secret" not in caplog.text
