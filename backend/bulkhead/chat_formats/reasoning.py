"""How each family marks its reasoning, which starts an answer unless the prompt has opened it already."""

from dataclasses import dataclass

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opener: str
    closer: str
    answer_opener: str = ""
    """What must come before an answer's text."""
    answer_closer: str = ""
    framing: tuple[str, ...] = ()
    """Other markers that may stand in an answer, and are no part of its text."""

    @property
    def frames_answer(self) -> bool:
        """The answer has markup of its own, so it is never returned as the model wrote it."""
        return bool(self.answer_opener or self.answer_closer)

    @property
    def answer_markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.answer_opener, self.answer_closer, *self.framing)))

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *self.answer_markers)


THINK = ReasoningFormat("<think>", "</think>")
# A template has the first format whose opener is in it.
REASONING_FORMATS = {
    "openai_gptoss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_opener="<|channel|>final<|message|>",
        framing=("<|channel|>commentary<|message|>", "<|end|><|start|>assistant", "<|return|>"),
    ),
    "kimi_k3": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
        answer_closer="<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", framing=("<|tool_response>",)),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "minimax_m3": ReasoningFormat("<mm:think>", "</mm:think>", framing=("</mm:think>",)),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "think": THINK,
}

_THINK_PARSERS = """deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 glm45 glm47 kimi_k2 lfm2 minimax_m2
    minimax_m2_append_think nemotron_v3 olmo3 qwen3 step3"""
VLLM_REASONING_PARSERS = {name: name for name in REASONING_FORMATS} | dict.fromkeys(
    _THINK_PARSERS.split(), "think"
)
"""The format for each value of `reasoning_parser`."""
