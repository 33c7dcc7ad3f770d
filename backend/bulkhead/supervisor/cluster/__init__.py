"""Ranks on a Ray cluster. Ray finds the nodes and starts an actor on each; all else goes over TCP.

In the stub: `hosts`, `driver`, `link`, `remote`. In its child: `keeper`, `joining`, `placing`, `shares`.
On each node: `actor`, `node`. Only `joining`, `placing` and `actor` import Ray.
"""

from bulkhead.supervisor.cluster.hosts import RayHosts

__all__ = ["RayHosts"]
