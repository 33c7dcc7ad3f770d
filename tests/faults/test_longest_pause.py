from tests.faults.rig import STREAMS, Rig
from tests.servers import wait_until

PAUSE = "bulkhead_longest_pause_seconds"


def test_a_recovery_shows_in_the_longest_pause_of_every_stream_that_it_held_up(tmp_path, tiny_llama):
    with Rig(tmp_path, tiny_llama, standby=False, hang_timeout_s=3) as rig:
        rig.orders.give("stop", "decode", rank=0)
        rig.run_streams()
        (incident,) = rig.new_incidents()
        wait_until(lambda: rig.metric(f"{PAUSE}_count") == STREAMS)
        page = rig.metrics()
    assert incident.cause == "hang"
    short = [count for labels, count in page.series(f"{PAUSE}_bucket") if float(labels["le"]) == 2]
    assert short == [0]
    assert page.total(f"{PAUSE}_sum") > 2 * STREAMS
