"""Which adapter is in which of the ranks' slots. One that no running sequence uses may be replaced."""

from collections import OrderedDict

from bulkhead.engine.adapter_files import AdapterFile


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._adapters: list[AdapterFile | None] = [None] * count
        self._users = [0] * count
        self._unused = OrderedDict.fromkeys(range(count))
        self._unsent: set[int] = set()

    def _holding(self, adapter: AdapterFile) -> int | None:
        return next(
            (i for i, held in enumerate(self._adapters) if held and held.digest == adapter.digest), None
        )

    def has_room_for(self, adapter: AdapterFile) -> bool:
        return bool(self._unused) or self._holding(adapter) is not None

    def take(self, adapter: AdapterFile) -> int:
        slot = self._holding(adapter)
        if slot is None:
            slot = next(iter(self._unused))
            self._adapters[slot] = adapter
            self._unsent.add(slot)
        self._unused.pop(slot, None)
        self._users[slot] += 1
        return slot

    def release(self, slot: int) -> None:
        self._users[slot] -= 1
        if not self._users[slot]:
            self._unused[slot] = None

    def take_loads(self) -> list[tuple[int, AdapterFile]]:
        """What must reach the ranks before the next step."""
        loads = [(slot, adapter) for slot in sorted(self._unsent) if (adapter := self._adapters[slot])]
        self._unsent.clear()
        return loads

    def forget(self) -> None:
        """New ranks have empty slots."""
        for slot in self._unused:
            self._adapters[slot] = None
        self._unsent = set(range(len(self._adapters)))
