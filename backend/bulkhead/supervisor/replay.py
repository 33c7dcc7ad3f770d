"""Loads the model into fresh memory, on the devices that remain: the same ones, spares, or fewer."""

import logging

from bulkhead.errors import Unavailable
from bulkhead.supervisor.group_manager import GroupManager
from bulkhead.supervisor.health.faults import Fault
from bulkhead.supervisor.worker_group import WorkerGroup

log = logging.getLogger("bulkhead")


async def load_again(groups: GroupManager, model: str) -> WorkerGroup:
    """Returns new ranks, loaded or faulted. Raises `Unavailable` if no allowed size can serve the model."""
    former_size = len(groups.devices) // groups.settings.pipeline_parallel_size
    most, least = former_size, groups.settings.min_tensor_parallel_size or former_size
    refusals: list[str] = []
    while most >= least:
        await groups.clear()
        await groups.place(range(most, least - 1, -1))
        group = await groups.spawn()
        try:
            await groups.prepare(group, attach=False)
            return group
        except Fault as fault:
            if not (groups.has_moved(group) and fault.failure and fault.failure.kind == "refusal"):
                return group
            assert groups.inspected and fault.rank is not None
            spares = [device for device in group.devices if device not in groups.devices]
            lacks_room = fault.failure.code == Unavailable.code
            refusal = f"with a tensor_parallel_size of {group.tp_size}, {fault.detail}"
            if spares and lacks_room and group.tp_size == former_size:
                # The model did fit so many devices. Every rank reports a lack of room for the cache.
                culprit = group.devices[fault.rank]
                for spare in [culprit] if culprit in spares else spares:
                    groups.retired[spare] = f"a spare is of no use ({fault.detail})"
            elif lacks_room and groups.inspected.model.vision:
                log.warning("%s: trying without the vision tower, since %s", model, refusal)
                groups.leave_out_tower()
            else:
                refusals.append(refusal)
                most = group.tp_size - 1
    raise Unavailable(f"the model does not load on the devices that remain: {refusals[0]}")
