"""A placement group with one bundle and one actor for each node, on nodes that answer."""

import contextlib
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from bulkhead.errors import Unavailable
from bulkhead.supervisor.hosts.ray import wire
from bulkhead.supervisor.hosts.ray.actor import DISTRIBUTION, BulkheadNode
from bulkhead.supervisor.hosts.ray.rank_assignment import assign_ranks, splits_a_stage

_PROBE_TIMEOUT_S = 1.0
_POLL_S = 0.2
_GRANT_TIMEOUT_S = 2.0
_SPLIT_AFTER_S = 2.0
"""Resources that were just released take a moment to show. Wait this long before splitting a stage."""
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
RayNode = dict[str, Any]


def _is_reachable(node: RayNode) -> bool:
    """Ray lists a dead node as alive for up to a minute, and would place on it."""
    try:
        with socket.create_connection(
            (node["NodeManagerAddress"], node["NodeManagerPort"]), _PROBE_TIMEOUT_S
        ) as sock:
            # The kernel accepts for a frozen process too. Under TLS the answer is a reset.
            with contextlib.suppress(ConnectionError):
                sock.sendall(_HTTP2_PREFACE)
                sock.recv(1)
            return True
    except OSError:
        return False


def _probe_nodes() -> tuple[list[RayNode], list[RayNode]]:
    """The nodes that answer, and those that Ray lists as alive but that do not."""
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    with ThreadPoolExecutor(64) as pool:
        answers = list(zip(nodes, pool.map(_is_reachable, nodes), strict=True))
    return [node for node, up in answers if up], [node for node, up in answers if not up]


class _Offer(NamedTuple):
    """What one node has of the ranks' resource."""

    node: RayNode
    free: int
    retired: int
    """Devices that Ray counts as free, and that are not to be used."""
    per_rank: int

    @property
    def ranks(self) -> int:
        return max(0, self.free // self.per_rank - self.retired)

    def describe(self, resource: str) -> str:
        address, total = self.node["NodeManagerAddress"], self.node["Resources"].get(resource, 0)
        retired = f" ({self.retired} retired)" if self.retired else ""
        return f"{address} has {self.free} of {total:g} free{retired}"


class NodePlacement:
    def __init__(self, join: wire.JoinCluster) -> None:
        self._join = join
        self._resource = join.resource
        self._group: PlacementGroup | None = None
        self._assignment: list[list[int]] = []
        self._actors: list[Any] = []

    def _release(self) -> None:
        # That ends the actors too.
        if self._group:
            remove_placement_group(self._group)
        self._group, self._actors = None, []

    def reserve(self, command: wire.Reserve, on_wait: Callable[[str], None]) -> None:
        self._release()
        join, wait_s, started, last_reason = self._join, command.wait_s, time.monotonic(), ""
        while True:
            nodes, unreachable = _probe_nodes()
            has_gpus = any(node["Resources"].get("GPU") for node in nodes + unreachable)
            resource: wire.Resource = self._resource or ("GPU" if has_gpus else "CPU")
            per_rank = join.threads if resource == "CPU" else 1
            available = available_resources_per_node()  # type: ignore[no-untyped-call]
            offers = [
                _Offer(
                    node,
                    int(available.get(node["NodeID"], {}).get(resource, 0)),
                    command.num_retired.get(node["NodeManagerAddress"], 0),
                    per_rank,
                )
                for node in nodes
            ]
            # As `assign_ranks` orders them.
            offers.sort(key=lambda offer: offer.ranks, reverse=True)
            waited_s = time.monotonic() - started
            for tp_size in command.tp_sizes if waited_s >= wait_s else command.tp_sizes[:1]:
                if assignment := assign_ranks([offer.ranks for offer in offers], join.stages, tp_size):
                    break
            good_enough = assignment and (
                not splits_a_stage(assignment, tp_size) or waited_s >= min(_SPLIT_AFTER_S, wait_s)
            )
            if assignment and good_enough and self._create_group(offers, assignment, resource):
                self._resource, self._assignment = resource, assignment
                return
            node_notes = [offer.describe(resource) for offer in offers]
            node_notes += [f"{node['NodeManagerAddress']} does not answer" for node in unreachable]
            ranks = join.stages * tp_size
            need = f"{ranks} rank{'s' * (ranks > 1)} of {per_rank} {resource}{'s' * (per_rank > 1)}"
            problem = "did not grant the placement group" if assignment else "is too small"
            reason = f"{problem} for {need}: {', '.join(sorted(node_notes)[:32])}"
            if waited_s >= wait_s:
                key = "min_tensor_parallel_size" if tp_size < join.tp_size else "tensor_parallel_size"
                raise Unavailable(f"{reason}; add nodes, or lower {key} or pipeline_parallel_size")
            if not assignment and waited_s >= _SPLIT_AFTER_S and reason != last_reason:
                on_wait(last_reason := reason)
            time.sleep(_POLL_S)

    def _create_group(self, offers: list[_Offer], assignment: list[list[int]], resource: str) -> bool:
        clean = ",".join(offer.node["NodeID"] for offer in offers if not offer.retired)
        bundles: list[dict[str, float]] = []
        selectors = []
        for offer, ranks in zip(offers, assignment, strict=False):
            bundles.append({resource: (len(ranks) + offer.retired) * offer.per_rank})
            selectors.append({"ray.io/node-id": f"in({offer.node['NodeID'] if offer.retired else clean})"})
        self._group = placement_group(bundles, "STRICT_SPREAD", bundle_label_selector=selectors)
        if not self._group.wait(_GRANT_TIMEOUT_S):
            self._release()
        return self._group is not None

    def start_actors(self, timeout_s: float) -> list[wire.NodeAddress]:
        """Start the actors, and have each listen for the supervisor."""
        assert self._group
        deadline = time.monotonic() + timeout_s
        by_id = {node["NodeID"]: node for node in ray.nodes()}  # type: ignore[no-untyped-call]
        placed = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        nodes = [by_id[placed[index]] for index in range(len(self._assignment))]
        self._actors = [
            ray.remote(BulkheadNode)
            .options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            .remote()
            for index, bundle in enumerate(self._group.bundle_specs)
        ]
        versions = self._gather([actor.version.remote() for actor in self._actors], nodes, deadline)
        for node, theirs in zip(nodes, versions, strict=True):
            if theirs != version(DISTRIBUTION):
                raise Unavailable(
                    f"has Bulkhead {theirs} on node {node['NodeManagerAddress']}, and this is "
                    f"{version(DISTRIBUTION)}; install the same version on every node"
                )
        # Last, as this starts a node's lease. Ray would store the secret if it went to the constructor.
        calls = [actor.listen.remote(self._join.secret, self._resource == "GPU") for actor in self._actors]
        addresses = self._gather(calls, nodes, deadline)
        for actor in self._actors:
            actor.serve.remote()
        return [
            wire.NodeAddress(host, port, ranks, gpus)
            for (host, port, gpus), ranks in zip(addresses, self._assignment, strict=True)
        ]

    @staticmethod
    def _gather(calls: list[Any], nodes: list[RayNode], deadline: float) -> list[Any]:
        results = []
        for call, node in zip(calls, nodes, strict=True):
            problem, missed = f"cannot start an actor on node {node['NodeManagerAddress']}", 0
            while not ray.wait([call], timeout=1)[0]:
                missed = 0 if _is_reachable(node) else missed + 1
                if missed > 1:
                    raise Unavailable(f"{problem}, which has stopped answering")
                if time.monotonic() > deadline:
                    raise Unavailable(f"{problem} in time; if it is only slow, raise startup_timeout_s")
            try:
                results.append(ray.get(call))
            except RayError as error:
                last = (str(error).strip() or type(error).__name__).splitlines()[-1][:500]
                raise Unavailable(
                    f'{problem}: {last}; every node needs the same "{DISTRIBUTION}[ray]"'
                ) from None
        return results
