"""A request's wishes for reasoning, as variables of the model's template."""

from dataclasses import dataclass

from bulkhead.chat_formats.reasoning import EFFORTS
from bulkhead.chat_formats.traits import ChatTraits
from bulkhead.gateway.fields import Body


@dataclass(frozen=True, slots=True)
class ReasoningRequest:
    effort: str | None = None
    """One of `EFFORTS`."""
    enabled: bool | None = None
    """Whether the model is to think. None leaves that to the effort, the budget and the template."""
    budget: int | None = None
    separate: bool = False
    """Return reasoning apart from the answer, even if nothing else here asks for it."""

    @property
    def thinks(self) -> bool | None:
        if self.enabled is False or self.effort == "none" or self.budget == 0:
            return False
        return True if self.enabled or self.effort or self.budget else None

    @property
    def separates(self) -> bool:
        return bool(self.separate or self.thinks or self.budget is not None)


def template_variables(request: ReasoningRequest, traits: ChatTraits) -> Body:
    if (thinks := request.thinks) is None:
        return {}
    name, on, off = traits.thinking_switch or ("enable_thinking", True, False)
    variables = {name: on if thinks else off}
    effort = request.effort if thinks else "none"
    if not traits.thinking_switch and "none" in traits.efforts:
        effort = effort or "high"
    if effort and (thinks or not traits.thinking_switch) and (known := _nearest(effort, traits.efforts)):
        variables["reasoning_effort"] = known
    if traits.takes_budget and (request.budget or not thinks):
        variables["thinking_budget"] = request.budget if thinks else 0
    return variables


def _nearest(effort: str, known: tuple[str, ...]) -> str | None:
    """Of two that are as near, the higher. The two extremes are never a guess for a moderate effort."""
    wanted = EFFORTS.index(effort)
    barred = {"none": effort != "none", "max": wanted < EFFORTS.index("xhigh")}
    levels = [EFFORTS.index(each) for each in known if not barred.get(each)]
    return EFFORTS[min(levels, key=lambda level: (abs(level - wanted), -level))] if levels else None
