"""A real Ray cluster of three nodes. The tests share it, and the last one destroys a node."""

import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from bulkhead.supervisor.hosts.ray.lease import HEARTBEAT_TIMEOUT_S, LEASE_S
from bulkhead.supervisor.incidents.reports import list_reports, read_report
from tests.faults.fault_server import unkillable
from tests.servers import wait_until, wait_until_gone
from tests.supervisor.hosts.ray.engine_process import PROMPTS, TOKENS, EngineProcess
from tests.supervisor.hosts.ray.namespaces import Cluster, skip_reason

SMALL = {"device": "cpu", "dtype": "float32", "threads": 1, "max_num_seqs": 4, "num_kv_blocks": 64}
TELLING_WORKER = """
import os, pathlib, socket
from bulkhead.worker.worker import Worker

class TellingWorker(Worker):
    def inspect(self, command):
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        gpus.insert(0, gpus.pop(self.rank_info.local_rank))
        pathlib.Path(__file__).with_name(f"{socket.gethostname()}-{os.getpid()}").write_text(",".join(gpus))
        return super().inspect(command)
"""


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray", reason='the cluster tests need pip install "triton-bulkhead[ray]"')
    if reason := skip_reason():
        pytest.skip(reason)
    with Cluster() as cluster:
        yield cluster


def parent_of(process):
    return " ".join(process.parent().cmdline())


def sockets(machine):
    tables = [Path(f"/proc/{machine.init.pid}/net/{name}") for name in ("tcp", "tcp6")]
    return [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]


def listening_addresses(machine):
    """In the kernel's hex format."""
    return {row[1].partition(":")[0] for row in sockets(machine) if row[3] == "0A"}


def is_retransmitting(machine):
    """Whether an established connection is waiting to send lost packets again."""
    return any(row[3] == "01" and int(row[6], 16) for row in sockets(machine))


def test_a_private_cluster_stays_on_loopback_is_replaced_and_goes_with_the_engine(
    cluster, tiny_llama, tmp_path
):
    machine, folders = cluster.add_machine(), set(cluster.folder.iterdir())
    # An address that Ray could prefer to loopback.
    machine.run("ip link add name eth0 type bridge", "ip address add 10.78.0.1/24 dev eth0")
    machine.run("ip link set dev eth0 up")
    with EngineProcess(machine, {"HOME": str(tmp_path)}, model=tiny_llama, standby=False, **SMALL) as engine:
        assert engine.receive() == "ready"
        expected = engine.generate()
        assert [len(tokens) for tokens in expected] == [TOKENS] * len(PROMPTS)
        (driver,) = [process for process in machine.processes(".reaper") if ".reaper" in parent_of(process)]
        (rank,) = machine.ranks().values()

        def end_cluster():
            # The node outlives its driver by a moment, in which the streams could finish.
            driver.kill()
            wait_until_gone([rank])

        assert engine.generate(end_cluster) == expected
        assert engine.ask("stats")["restarts"]["host"] == 1
        assert not engine.ask("stats")["imported_ray"]
        assert machine.processes("raylet") and not machine.processes("dashboard/dashboard.py")
        assert listening_addresses(machine) <= {"0100007F", "0000000000000000FFFF00000100007F"}
        machine.processes("engine_process.py")[0].kill()
        wait_until(lambda: not machine.processes(), 20, "a machine with no process")
    assert not [path for path in set(cluster.folder.iterdir()) - folders if "bulkhead" in path.name]
    assert not (tmp_path / ".ray").exists() and not machine.unroutable_packets()


def test_a_cluster_that_is_too_small_or_unreachable_fails_the_load_and_says_which(cluster, tiny_llama):
    nobody = cluster.access | {"RAY_ADDRESS": f"{cluster.machines[1].address}:6379"}
    four = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, **SMALL}
    with (
        EngineProcess(cluster.head, cluster.access, model=tiny_llama, startup_timeout_s=12, **four) as small,
        EngineProcess(cluster.head, nobody, model=tiny_llama, startup_timeout_s=12) as unreachable,
    ):
        assert "is too small for 4 ranks of 1 CPU: 10.77.0.1 has 1 of 1 free, 10.77.0.2" in small.receive()
        assert "the Ray cluster at 10.77.0.2:6379 is unreachable" in unreachable.receive()
    cluster.wait_until_clean()


def test_a_node_that_lacks_the_model_is_named(cluster, tiny_llama):
    bare, settings = cluster.machines[2], {"tensor_parallel_size": 3, "standby": False, **SMALL}
    bare.run(f"mount -t tmpfs none {tiny_llama}")
    try:
        with EngineProcess(cluster.head, cluster.access, model=tiny_llama, **settings) as engine:
            error = engine.receive()
    finally:
        bare.run(f"umount {tiny_llama}")
    assert error.startswith("NOT_FOUND") and "config.json" in error and f"on node {bare.address}" in error
    cluster.wait_until_clean()


def test_stages_get_a_node_each_then_a_spare_gpu_then_one_node_and_a_killed_engine_leaves_nothing(
    cluster, tiny_llama, tmp_path
):
    from tests.checkpoints import reference_greedy

    # Ray only counts GPUs. The ranks find that there are none, and compute on the CPU.
    settings = SMALL | {"device": "auto", "tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    settings |= {"min_tensor_parallel_size": 1, "standby": False}

    settings["worker_cls"] = f"{tmp_path / 'telling.py'}:TellingWorker"
    (tmp_path / "telling.py").write_text(TELLING_WORKER)

    def gpus_seen(machine):
        """By each of its ranks, the rank's own GPU first."""
        told = {rank: tmp_path / f"{machine.name}-{pid}" for pid, rank in machine.ranks().items()}
        return {rank: path.read_text().split(",") for rank, path in told.items()}

    with EngineProcess(cluster.head, cluster.access, model=tiny_llama, **settings) as engine:
        expected = reference_greedy(tiny_llama, PROMPTS[:1], TOKENS)
        assert engine.receive() == "ready"
        expected += (first := engine.generate())[1:]
        assert first == expected
        ranks = [list(machine.ranks().values()) for machine in cluster.machines[1:3]]
        assert sorted(sorted(rank.name()[-1] for rank in stage) for stage in ranks) == [
            ["0", "1"],
            ["2", "3"],
        ]
        for rank in ranks[0] + ranks[1]:
            assert len(set(rank.environ()["CUDA_VISIBLE_DEVICES"].split(",")) & {"0", "1", "2"}) == 2
            assert rank.environ()["NCCL_SOCKET_IFNAME"] == "eth0"

        wedged, (kept, lost) = ranks[0][0], cluster.machines[1:3]
        retired = gpus_seen(kept)[wedged][0]

        def assert_two_ranks_avoid_the_retired_gpu():
            seen = [set(gpus) for rank, gpus in gpus_seen(kept).items() if rank != wedged]
            assert seen == [{"0", "1", "2"} - {retired}] * 2

        with ExitStack() as faults:
            assert engine.generate(lambda: faults.enter_context(unkillable(wedged.pid))) == expected
            stats = engine.ask("stats")
            assert (stats["retired_devices"], stats["missing_ranks"]) == (1, 0)
            assert_two_ranks_avoid_the_retired_gpu()

            def lose_node():
                """Unlike a partition, this leaves no TCP connection backing off for the next test."""
                (raylet,) = lost.processes("raylet/raylet")
                raylet.suspend()
                faults.callback(raylet.resume)
                lost.processes("ray::Bulkhead")[0].kill()

            assert engine.generate(lose_node) == expected
            stats = engine.ask("stats")
            assert (stats["missing_ranks"], stats["restarts"]["host"]) == (2, 1)
            assert_two_ranks_avoid_the_retired_gpu()
        cluster.head.processes("engine_process.py")[0].kill()
        cluster.wait_until_clean()
    assert not any(machine.unroutable_packets() for machine in cluster.machines)


def test_streams_survive_a_frozen_rank_a_partition_and_a_killed_node_until_no_node_is_spare(
    cluster, tiny_llama, tmp_path
):
    from tests.checkpoints import reference_greedy

    settings = {"pipeline_parallel_size": 2, "max_restarts": 10, "incident_dir": tmp_path, **SMALL}

    def busy_worker():
        return next(machine for machine in cluster.machines[1:3] if machine.ranks())

    def incident(count):
        def active():
            return [report for report in map(read_report, list_reports(tmp_path)) if report.role == "active"]

        wait_until(lambda: len(active()) >= count, what="the incident's report")
        (report,) = active()[count - 1 :]
        return report, report.ranks[report.culprit]

    with EngineProcess(cluster.head, cluster.access, model=tiny_llama, **settings) as engine:
        expected = reference_greedy(tiny_llama, PROMPTS[:1], TOKENS)
        assert engine.receive() == "ready"

        # The supervisor's own pause does not count as missed heartbeats.
        expected += engine.generate(lambda: time.sleep(HEARTBEAT_TIMEOUT_S + 0.5))[1:]
        stats = engine.ask("stats")
        assert not any(stats["restarts"].values()) and not stats["imported_ray"]

        machine = busy_worker()
        stage = int(next(iter(machine.ranks().values())).name()[-1])
        frozen = machine.ranks()[stats["active_pids"][stage]]
        assert engine.generate(lambda: frozen.send_signal(signal.SIGSTOP)) == expected
        report, culprit = incident(1)
        assert (report.cause, report.action) == ("hang", "swap")
        assert (culprit.rank, culprit.host, culprit.condition) == (stage, machine.address, "stopped")
        assert engine.ask("stats")["active_pids"] == stats["standby_pids"]
        wait_until_gone([frozen])

        assert engine.generate(lambda: cluster.cut_off(machine)) == expected
        report, culprit = incident(2)
        assert (report.cause, report.action) == ("host", "replay")
        assert (culprit.host, culprit.condition) == (machine.address, "unreachable")
        wait_until(lambda: not machine.bulkhead_processes(), 3 * LEASE_S, "the end of the lease")

        # The node comes back in mid-stream, unnoticed, and is the spare for the next loss.
        assert engine.generate(lambda: cluster.heal(machine)) == expected
        # TCP has backed off meanwhile, and until it catches up Ray takes the node's CPU for reserved.
        wait_until(
            lambda: not is_retransmitting(machine) and not is_retransmitting(cluster.head),
            90,
            "TCP to catch up",
        )
        killed = busy_worker()
        assert killed is not machine
        assert engine.generate(killed.kill) == expected
        report, culprit = incident(3)
        assert (report.cause, report.action, culprit.host) == ("host", "replay", killed.address)

        started = time.monotonic()
        errors = engine.generate(lambda: cluster.cut_off(machine))
        assert time.monotonic() - started < 15
        for error in errors:
            assert error.startswith("UNAVAILABLE") and "too small" in error
            assert f"{machine.address} does not answer" in error
        assert incident(4)[0].action == "unload"
        cluster.wait_until_clean()
        assert engine.ask("stats")["state"] == "failed"
