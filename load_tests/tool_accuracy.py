"""How often a model whose template has no tools makes the right call, with our tool prompt and its own.

    bulkhead serve HuggingFaceTB/SmolLM2-1.7B-Instruct --openai-port 9000
    python load_tests/tool_accuracy.py --model HuggingFaceTB/SmolLM2-1.7B-Instruct [--reference FILE]

The reference is transformers with the publisher's prompt, which is read from SmolLM2's model card. Both
sides are greedy. Each call is then answered with a result, and the model gets a second turn through the
gateway. Exits with 1 if the gateway is right less often, or if any of its answers holds markup.
"""

import argparse
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import openai
from harness.tool_questions import QUESTIONS, Question

CARD = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CALL_TOKENS, ANSWER_TOKENS = 80, 40
MARKUP = re.compile(r'</?tool|"name"\s*:|"arguments"|\b(NAME|KEY|VALUE)\b')
Calls = list[tuple[str, Any]]


class Outcome(NamedTuple):
    calls: Calls
    texts: list[str]
    answered: bool
    """The second turn was text, and not another call."""


def publisher_prompt(card: Path | None) -> str:
    from huggingface_hub import hf_hub_download

    text = (card or Path(hf_hub_download(CARD, "README.md"))).read_text()
    if not (found := re.search(r'system_prompt = Template\("""(.*?)"""\)', text, re.DOTALL)):
        sys.exit("The model card has no tool prompt; give a copy that has one with --card.")
    return found[1]


def reference_texts(model_id: str, prompt: str) -> dict[str, str]:
    """By question. Questions with the same tools are one batch, and share the system message's cache."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model_id, padding_side="left")
    # On many a CPU, bfloat16 is far slower.
    model: Any = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    encode = partial(tokenizer.apply_chat_template, return_dict=False)
    texts: dict[str, str] = {}
    for tools, questions in groupby(QUESTIONS, lambda question: question.tools):
        asked = [question.text for question in questions]
        system = {"role": "system", "content": prompt.replace("{{ tools }}", json.dumps(tools))}
        shared = encode([system], return_tensors="pt")
        with torch.no_grad():
            cache = model(shared, logits_to_keep=1).cache
        cache.batch_repeat_interleave(len(asked))
        chats = [[system, {"role": "user", "content": text}] for text in asked]
        rests = [ids[shared.shape[1] :] for ids in encode(chats, add_generation_prompt=True)]
        own, shared = tokenizer.pad({"input_ids": rests}, return_tensors="pt"), shared.expand(len(asked), -1)
        ids = torch.cat([shared, own.input_ids], dim=1)
        mask = torch.cat([torch.ones_like(shared), own.attention_mask], dim=1)
        output = model.generate(
            ids, attention_mask=mask, cache=cache, max_new_tokens=CALL_TOKENS, do_sample=False
        )
        texts |= zip(
            asked, tokenizer.decode(output[:, ids.shape[1] :], skip_special_tokens=True), strict=True
        )
    return texts


def reference_calls(text: str) -> Calls:
    found = re.search(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)
    try:
        return [(call["name"], call["arguments"]) for call in json.loads(found[1])] if found else []
    except (ValueError, TypeError, KeyError):
        return []


def through_gateway(client: openai.OpenAI, name: str, question: Question) -> Outcome:
    ask: Any = partial(client.chat.completions.create, model=name, temperature=0)
    messages: list[Any] = [{"role": "user", "content": question.text}]
    first = ask(messages=messages, tools=question.tools, max_tokens=CALL_TOKENS).choices[0].message
    if not first.tool_calls:
        return Outcome([], [first.content or ""], False)
    messages.append(first)
    messages += [{"role": "tool", "tool_call_id": c.id, "content": question.result} for c in first.tool_calls]
    second = ask(messages=messages, tools=question.tools, max_tokens=ANSWER_TOKENS).choices[0].message
    calls = [(call.function.name, parse(call.function.arguments)) for call in first.tool_calls]
    answered = bool(second.content) and not second.tool_calls
    return Outcome(calls, [first.content or "", second.content or ""], answered)


def parse(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def is_right(question: Question, calls: Calls) -> bool:
    """Exactly the labelled call. Only the case of a string may differ."""

    def folded(arguments: object) -> object:
        if not isinstance(arguments, dict):
            return None
        return {key: value.lower() if isinstance(value, str) else value for key, value in arguments.items()}

    return [(name, folded(given)) for name, given in calls] == [(question.name, folded(question.arguments))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=CARD, help="the checkpoint that the gateway serves")
    parser.add_argument("--url", default="http://127.0.0.1:9000/v1")
    parser.add_argument("--name", default="llm", help="the model's name in the gateway")
    parser.add_argument("--card", type=Path, help="a copy of the model card, in place of the hub's")
    parser.add_argument("--reference", type=Path, help="keeps transformers' answers for the next run")
    options = parser.parse_args()

    kept = (
        json.loads(options.reference.read_text()) if options.reference and options.reference.exists() else {}
    )
    if options.model not in kept:
        kept[options.model] = reference_texts(options.model, publisher_prompt(options.card))
        if options.reference:
            options.reference.write_text(json.dumps(kept, indent=1))
    theirs = sum(is_right(q, reference_calls(kept[options.model][q.text])) for q in QUESTIONS)

    with openai.OpenAI(base_url=options.url, api_key="unused") as client, ThreadPoolExecutor(30) as pool:
        # Requests that start together would each compute the tools' part of the prompt.
        for _, (first, *_) in groupby(QUESTIONS, lambda question: question.tools):
            messages: Any = [{"role": "user", "content": first.text}]
            tools: Any = first.tools
            client.chat.completions.create(model=options.name, messages=messages, tools=tools, max_tokens=1)
        outcomes = list(pool.map(partial(through_gateway, client, options.name), QUESTIONS))
    ours = leaks = 0
    for question, outcome in zip(QUESTIONS, outcomes, strict=True):
        right, leaked = is_right(question, outcome.calls), any(map(MARKUP.search, outcome.texts))
        ours, leaks = ours + right, leaks + leaked
        if leaked or not (right and outcome.answered):
            fault = "markup" if leaked else "unanswered" if right else "wrong"
            print(f"{fault}: {question.text} {outcome.calls} {outcome.texts}")
    print(f"right calls of {len(QUESTIONS)}: gateway {ours}, transformers {theirs}")
    called, answered = sum(bool(o.calls) for o in outcomes), sum(o.answered for o in outcomes)
    print(f"second turns answered in words: {answered} of {called}; answers with markup: {leaks}")
    return int(ours < theirs or leaks > 0)


if __name__ == "__main__":
    sys.exit(main())
