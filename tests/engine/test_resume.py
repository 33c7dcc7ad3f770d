"""Requests of every kind, cut at a random token and resumed on a second engine."""

import asyncio
import copy
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

import pytest
import tokenizers

from bulkhead import BulkheadError, Chat, Engine, ResumeRecord, SamplingParams
from bulkhead.engine.inputs import resumption
from bulkhead.errors import InvalidArgument, Overloaded, Unavailable
from bulkhead.polling import wait_until
from bulkhead.resume import DeliveredSample
from tests.checkpoints import EOS, write_adapter, write_checkpoint
from tests.engine.workloads import Listener, random_prompt
from tests.models.editing import edit_weights
from tests.models.families import MODELS
from tests.pictures import noise, with_images

LONG, SHORT = 160, 128
"""The lengths of the first engine and of the second."""
TEMPLATE = "{{ strftime_now('%d %b %Y') }}{{ messages[0].content }}{{ '<think>' if thinks }}"
LETTERS = list(range(64, 68))
"""The ids of a to d."""
PARTS_OF_CHARACTERS = [102, 127, 158, 224, 64]
RULES = [
    {},
    {"temperature": 0, "logprobs": 3},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "prompt_logprobs": 1},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.4},
    {"logit_bias": {EOS: 9.0, 70: 2.0}, "min_tokens": 6},
    {"allowed_token_ids": LETTERS, "bad_words": ["ab", "cc", "dab"], "temperature": 3},
    {"allowed_token_ids": LETTERS, "stop": ["abc", "dd", "bacab"], "temperature": 3, "min_tokens": 4},
    {"allowed_token_ids": LETTERS, "stop": "cab", "temperature": 3, "include_stop_str_in_output": True},
    {"allowed_token_ids": PARTS_OF_CHARACTERS, "stop": "éé", "temperature": 3},
    {"allowed_token_ids": LETTERS[:2], "temperature": 0},
    {"stop_token_ids": list(range(0, 256, 9)), "skip_special_tokens": False},
    {"detokenize": False},
    {"structured_outputs": {"regex": "[a-fé]{3,12}[0-9]"}},
    {"structured_outputs": {"choice": ["a cab", "a crab"]}, "stop": "abs"},
    {"structured_outputs": {"json": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}}},
    {"structured_outputs": {"regex": "[xy]{5}"}, "thinking_token_budget": 4},
    {"thinking_token_budget": 3, "truncate_prompt_tokens": -1},
]


def changed(**changes):
    return SamplingParams(
        **{"max_tokens": 8, "ignore_eos": True, "allowed_token_ids": LETTERS, "seed": 1} | changes
    )


PARAMS = changed()


@contextmanager
def pair(folder, first, second):
    """The second has the checkpoint in another folder."""
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        other = shutil.copytree(folder, folder.with_name(f"{folder.name}-copy"))
        common = {"standby": False, "threads": 1, "hang_timeout_s": 120}
        starting = [
            pool.submit(Engine, folder, max_model_len=LONG, **common, **first),
            pool.submit(Engine, other, max_model_len=SHORT, **common, **second),
        ]
        yield [stack.enter_context(engine.result()) for engine in starting]


@pytest.fixture(scope="module")
def engines(tmp_path_factory, faults):
    """With sliding windows and reasoning. The second speculates, chunks and preempts."""
    root = tmp_path_factory.mktemp("resume")
    folder = write_checkpoint(root / "model", "ministral")
    adapters = [write_adapter(root / name, folder, seed) for seed, name in enumerate("ab")]
    common = {"enable_lora": True, "reasoning_parser": "qwen3", "chat_template": TEMPLATE}
    cramped = {
        "num_kv_blocks": 12,
        "max_num_batched_tokens": 23,
        "max_queued_tokens": 50_000,
        "speculative_config": {
            "method": "ngram",
            "adaptive": False,
            "num_speculative_tokens": 3,
            "prompt_lookup_min": 1,
        },
    }
    with pair(folder, common, common | cramped | faults.settings) as (first, second):
        for engine, own in zip((first, second), adapters, strict=True):
            engine.add_lora("a", adapters[0])
            engine.add_lora("changed", own)
        first.add_lora("only here", adapters[1])
        yield first, second


def start(engine, prompt, params, record=None, **options):
    listener = Listener()
    try:
        listener.id = engine.submit(prompt, params, listener, resume=record or ResumeRecord(), **options)
    except BulkheadError as error:
        listener(error)
    return listener


def outputs_of(listener):
    assert listener.ended.wait(120)
    assert not isinstance(listener.items[-1], BulkheadError), listener.items[-1]
    return listener.items


def record_of(outputs):
    record = ResumeRecord()
    for output in outputs:
        record.add(output)
    return ResumeRecord.from_json(record.to_json())


def essence(outputs):
    whole = copy.deepcopy(outputs[0])
    for output in outputs[1:]:
        whole.extend(copy.deepcopy(output))
    return whole.outputs, whole.prompt_token_ids, whole.starts_in_reasoning


def run(engine, prompt, params, record=None):
    return with_plain_logprobs(outputs_of(start(engine, prompt, params, record)))


def with_plain_logprobs(outputs):
    """Until they are read they refer to the tokenizer, which a copy would take along."""
    for output in outputs:
        _ = output.prompt_logprobs, [sample.logprobs for sample in output.outputs]
    return outputs


def check_cuts(rng, first, second, requests):
    """Each is cut, resumed on `second`, cut again and resumed on `first`."""
    listeners = [start(first, *request) for request in requests]
    wholes = streams = [with_plain_logprobs(outputs_of(listener)) for listener in listeners]
    for engine in (second, first):
        # A sample's end is where text is held back and a grammar lags, so some cuts go there.
        kept = [
            s[: max(1, rng.choice([*rng.choices(range(len(s)), k=3), len(s) - 1, len(s)]))] for s in streams
        ]
        listeners = [start(engine, *request, record_of(k)) for request, k in zip(requests, kept, strict=True)]
        rests = [with_plain_logprobs(outputs_of(listener)) for listener in listeners]
        assert not any(output.prompt_logprobs for rest in rests for output in rest)
        streams = [had + rest for had, rest in zip(kept, rests, strict=True)]
        for request, whole, stream in zip(requests, wholes, streams, strict=True):
            assert essence(stream) == essence(whole), request


def random_params(rng, rules, **others):
    drawn = {"n": rng.choice([1, 1, 2, 4]), "seed": rng.choice([None, rng.randrange(-99, 99)])}
    drawn |= {"max_tokens": rng.randint(8, 24), "logprobs": rng.choice([None, 0, 2])}
    return SamplingParams(**drawn | others | rules)


@pytest.mark.parametrize("seed", range(3))
def test_tokens_text_and_logprobs_equal_those_of_the_uncut_run(engines, seed):
    rng, requests = random.Random(seed), []
    for rules in RULES:
        chat = Chat([{"role": "user", "content": "Why?"}], None, {"thinks": "thinking_token_budget" in rules})
        prompts = [chat, "Où ça ? " * rng.randint(1, 5), random_prompt(rng.randint(1, 50), seed)]
        prompt = chat if "thinking_token_budget" in rules else rng.choice(prompts)
        plain = {} if "thinking_token_budget" in rules else {"structured_outputs_after_reasoning": False}
        requests.append((prompt, random_params(rng, rules, lora_name=rng.choice([None, "a"]), **plain)))
    check_cuts(rng, *engines, requests)


def test_the_same_with_images_and_recurrent_state(tmp_path):
    MODELS["qwen3_5"].write(folder := tmp_path / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<vision>", "<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 1, "max_pixels": 1024}))
    rng = random.Random(0)
    prompts = [
        with_images("See <image>, and say " * 2, noise((20, 12), at), noise((8, 8))) for at in range(4)
    ]
    requests = [(rng.choice([*prompts, "No picture."]), random_params(rng, rules)) for rules in RULES[:14]]
    with pair(folder, {}, {"num_state_slots": 9, "max_num_batched_tokens": 23}) as (first, second):
        check_cuts(rng, first, second, requests)
        record = record_of(run(first, prompts[0], PARAMS)[:2])
        assert "another prompt or other images" in start(second, prompts[1], PARAMS, record).wait().reason


def test_text_that_a_grammar_held_back_comes_after_its_last_token(engines):
    first, second = engines
    rules = {"structured_outputs": {"choice": ["cab"]}, "structured_outputs_after_reasoning": False}
    params = SamplingParams(stop="abs", **rules)
    *outputs, last = run(first, "a", params)
    assert (last.outputs[0].text, last.outputs[0].token_ids) == ("ab", [])
    for had, text in ((outputs, "ab"), ([*outputs, last], "")):
        [rest] = run(second, "a", params, record_of(had))
        assert (rest.outputs[0].text, rest.outputs[0].finish_reason, rest.finished) == (text, "stop", True)


def test_the_template_keeps_the_day_on_which_the_stream_began(engines, monkeypatch):
    class LongAgo(datetime):
        @classmethod
        def now(cls):
            return datetime(2001, 2, 3)

    first, second = engines
    chat = Chat([{"role": "user", "content": "?"}])
    with monkeypatch.context() as patch:
        patch.setattr(resumption, "datetime", LongAgo)
        whole = run(first, chat, PARAMS)
    assert first.detokenize(whole[0].prompt_token_ids) == "03 Feb 2001?"
    assert essence(whole[:3] + run(second, chat, PARAMS, record_of(whole[:3]))) == essence(whole)


def test_the_length_of_the_first_model_holds_on_a_longer_one_and_a_shorter_says_when_it_is_outgrown(engines):
    long, short = engines
    unlimited = changed(max_tokens=None)
    truncated = changed(truncate_prompt_tokens=-1)
    for prompt, params in ((random_prompt(SHORT - 9), unlimited), (random_prompt(200), truncated)):
        whole = run(short, prompt, params)
        assert essence(whole[:3] + run(long, prompt, params, record_of(whole[:3]))) == essence(whole)

    whole = run(long, prompt := random_prompt(SHORT - 9), unlimited)
    error = (rest := start(short, prompt, unlimited, record_of(whole[:3]))).wait()
    assert error.reason.startswith("cannot resume here: the stream needs more tokens")
    stream = whole[:3] + rest.items[:-1]
    assert len(record_of(stream).samples[0].token_ids) == 9
    assert start(short, prompt, unlimited, record_of(stream)).wait().reason == error.reason
    assert essence(stream + run(long, prompt, unlimited, record_of(stream))) == essence(whole)
    record = record_of(run(long, prompt := random_prompt(200), truncated)[:1])
    assert start(short, prompt, truncated, record).wait().reason == error.reason


def test_a_record_that_does_not_fit_is_refused_by_name(engines):
    first, second = engines
    token = run(first, "a", PARAMS)[0].resume_token

    def refusal(*samples, token=token, prompt="a", **changes):
        record = ResumeRecord(token, [DeliveredSample(*sample) for sample in samples or [([64], 1)]])
        error = start(second, prompt, changed(**changes), record).wait()
        assert isinstance(error, InvalidArgument)
        return error.reason

    def begun(**changes):
        return {"token": run(first, "a", changed(**changes))[0].resume_token, **changes}

    any_token = begun(allowed_token_ids=None, ignore_eos=False, stop=("bb",))
    plain = begun(structured_outputs={"regex": "ab"}, structured_outputs_after_reasoning=False)
    refusals = [
        (refusal(token=token[:-9] + token[-8:]), "damaged token"),
        (refusal(token=token[:20] + "AAAA" + token[24:]), "damaged token"),
        (refusal(token=""), "damaged token"),
        (refusal(prompt="b"), "another prompt"),
        (refusal(temperature=0.5, seed=None), "differs in temperature, seed"),
        (refusal(n=2), "1 samples, and the request's n is 2"),
        (refusal(([64] * 9, 9)), "more tokens after its end, at position 8"),
        (refusal(([EOS, 64], 1), **any_token), "after its end, at position 1"),
        (refusal(([65, 65, 64], 1), **any_token), "after its end, at position 2"),
        (refusal(([64, 65, 64], 3), **plain), "after its end, at position 2"),
        *((refusal(([id], 1)), "outside the vocabulary") for id in (-1, 259, 2**31, "a")),
        (refusal(([64, 70], 2)), "the request forbids, at position 1"),
        (refusal(([64, 64], 2), **plain), "the request forbids, at position 1"),
        (refusal(([64], 2)), "text_bytes of 2, and its tokens come with 1"),
        (refusal(([127, 102], 1), **any_token), "text_bytes of 1, and its tokens come with 2"),
        (refusal(([64], -1)), "text_bytes must be"),
        (refusal(([64], 1, float("nan"))), "cumulative_logprob must be"),
    ]
    for reason, named in refusals:
        assert reason.startswith("resume") and named in reason
    assert refusal(token="r2.abcd").startswith("cannot resume here: the stream began on a version")
    assert refusal(**begun(lora_name="changed")).startswith("cannot resume here: this adapter differs")
    assert refusal(**begun(lora_name="only here")).startswith("cannot resume here: this model has no adapter")
    record = ResumeRecord(token, [DeliveredSample([64], 1)])
    assert outputs_of(start(second, "a", changed(timeout_s=99, priority=1), record))


def test_hand_over_ends_only_resumable_streams_and_the_queue_counts_delivered_tokens(engines, faults):
    first, second = engines
    record = record_of(run(first, "a", PARAMS)[:2])
    faults.hold()
    handed_over, kept = (start(second, "a", PARAMS, record, hand_over=flag) for flag in (True, False))
    wait_until(lambda: second.stats().running)
    # It waits behind the steps that are held.
    second.submit(random_prompt(100), PARAMS, plain := Listener(), request_id="plain")
    second.submit(random_prompt(100, 1), PARAMS, Listener())
    huge = ResumeRecord(record.token, [DeliveredSample([64] * 50_000, 50_000)])
    assert isinstance(start(second, "a", PARAMS, huge).wait(), Overloaded)
    second.hand_over()
    assert isinstance(handed_over.wait(), Unavailable)
    faults.release()
    assert kept.wait().finished and plain.wait().resume_token is None


def test_stream_takes_a_record_and_a_rank_may_die_in_a_resume(engines, faults):
    first, second = engines
    params = changed(n=2, seed=None, presence_penalty=1.0)
    whole = run(first, "abc", params)

    async def rest():
        return [output async for output in second.stream("abc", params, resume=record_of(whole[:4]))]

    faults.inject("kill", "after step", rank=0)
    assert essence(whole[:4] + asyncio.run(rest())) == essence(whole)
    assert not faults.pending() and second.fingerprint == first.fingerprint


def test_other_weights_are_refused_once_new_ranks_have_read_them(engines, faults):
    """This changes the second engine for good."""
    first, second = engines
    record = record_of(run(first, "a", PARAMS)[:2])
    edit_weights(
        Path(second.settings.model), lambda tensors: {name: 1.01 * each for name, each in tensors.items()}
    )
    assert run(second, "a", PARAMS, record)
    faults.inject("device", "after step", rank=0)
    run(second, "a", PARAMS)
    wait_until(lambda: second.fingerprint != first.fingerprint)
    error = start(second, "a", PARAMS, record).wait()
    assert error.reason.startswith("cannot resume here: this model differs in its weights from")
