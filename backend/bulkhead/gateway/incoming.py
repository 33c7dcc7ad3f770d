"""What a route is given."""

from dataclasses import dataclass

from bulkhead.client import AsyncClient
from bulkhead.client.cards import ModelCard
from bulkhead.gateway.catalog import ServedModel
from bulkhead.gateway.fields import Body
from bulkhead.tasks import Task, unsupported_task


@dataclass(frozen=True, slots=True)
class Incoming:
    """A request whose keys are known, with the model that it names."""

    client: AsyncClient
    target: ServedModel
    card: ModelCard
    body: Body
    size: int
    """Of the body, in bytes."""

    def require(self, task: Task) -> None:
        if task not in self.card.tasks:
            raise unsupported_task(task, self.card.tasks)
