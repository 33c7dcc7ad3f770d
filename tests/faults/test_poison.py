"""Blame on a real server, with the default `max_restarts` and `hang_timeout_s`."""

import pytest

from bulkhead.errors import BulkheadError, Unavailable
from tests.faults.rig import Rig
from tests.servers import wait_until
from tests.workers import POISON, SLOW

CONVICTED = "this request brought the model's ranks down"


@pytest.fixture(scope="module")
def rig(tmp_path_factory, tiny_llama):
    with Rig(tmp_path_factory.mktemp("poison"), tiny_llama) as rig:
        rig.undisturbed = rig.run_streams()
        yield rig


def beside_streams(rig, prompt):
    calls = rig.open_streams()
    call = rig.submit(prompt, max_tokens=5, ignore_eos=True)
    rig.wait_for_requests(len(calls) + 1)
    return calls, call


def assert_undisturbed(rig, calls):
    assert [call.result().token_ids for call in calls] == rig.undisturbed


def test_request_that_kills_ranks_fails_alone_and_is_then_refused_with_no_restart(rig):
    # Twice, since the restarts that convict a request are not counted.
    for prompt in ([5, 6, POISON, 7], [POISON]):
        calls, poisoned = beside_streams(rig, prompt)
        rig.orders.release()
        with pytest.raises(BulkheadError, match=CONVICTED):
            poisoned.result()
        assert_undisturbed(rig, calls)
        assert rig.new_incidents(4)[-1].outcome == "recovered, and one request failed"

    ranks = rig.settle()
    with pytest.raises(BulkheadError, match=CONVICTED):
        rig.generate([5, 6, POISON, 7], max_tokens=5, ignore_eos=True)
    assert rig.run_streams() == rig.undisturbed
    assert rig.settle() == ranks


def test_client_that_gives_up_and_retries_changes_nothing(rig):
    for prompt in ([1, POISON], [2, POISON]):
        # Each try is gone by the time that its step kills the rank.
        rig.orders.hold()
        first = rig.submit(prompt, max_tokens=5, ignore_eos=True)
        wait_until(lambda: rig.metric("bulkhead_requests_running") == 1)
        first.cancel()
        rig.wait_for_requests(0)
        calls = rig.open_streams()
        rig.orders.release()
        assert_undisturbed(rig, calls)
        assert rig.new_incidents(4)[-1].outcome == "recovered, and one request failed"
        with pytest.raises(BulkheadError, match=CONVICTED):
            rig.generate(prompt, max_tokens=5, ignore_eos=True)
    rig.wait_until_idle()


def test_step_that_is_slower_than_the_timeout_completes_on_a_retry(rig):
    calls, slow = beside_streams(rig, [5, SLOW, 7])
    rig.orders.release()
    assert len(slow.result().token_ids) == 5
    assert_undisturbed(rig, calls)
    (incident,) = rig.new_incidents()
    assert (incident.cause, incident.action) == ("hang", "swap")
    wait_until(lambda: "that was no hang" in rig.log, what="the log line")


def test_host_on_which_every_real_step_dies_unloads_and_blames_no_client(tmp_path, tiny_llama):
    with Rig(tmp_path, tiny_llama) as rig:
        calls = rig.open_streams()
        rig.orders.sicken()
        rig.orders.release()
        for call in calls:
            with pytest.raises(Unavailable, match="the host is at fault"):
                call.result()
        wait_until(lambda: rig.model_state() == "UNAVAILABLE", what="the unload")
        actions = [incident.action for incident in rig.new_incidents(5)]
        assert actions == ["swap", "swap", "swap", "replay", "unload"]
