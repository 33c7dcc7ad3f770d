import math
from collections import Counter

import pytest
import torch

from bulkhead import SamplingParams
from tests.checkpoints import EOS, TOKENIZER_SIZE, reference_greedy
from tests.engine.workloads import random_prompt

PROMPT = random_prompt(70, seed=9)


@pytest.fixture(scope="module")
def exact(start):
    with start(dtype="float32", max_num_batched_tokens=24) as engine:
        yield engine


@torch.no_grad()
def logits_of(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0]


def test_logprobs_with_chunks_and_again_when_the_prompt_is_cached(exact, reference):
    params = SamplingParams(
        seed=3, temperature=2, max_tokens=12, ignore_eos=True, logprobs=3, prompt_logprobs=2
    )
    for _ in range(2):
        (output,) = exact.generate(PROMPT, params)
        sample = output.outputs[0]
        tokens = PROMPT + sample.token_ids
        first, *positions = output.prompt_logprobs + sample.logprobs
        assert first is None
        rows = logits_of(reference, tokens[:-1]).log_softmax(-1)
        for at, (token, found, row) in enumerate(zip(tokens[1:], positions, rows, strict=True), 1):
            top = row.topk(2 if at < len(PROMPT) else 3).indices.tolist()
            assert list(found) == [token, *(other for other in top if other != token)]
            for other, entry in found.items():
                assert entry.logprob == pytest.approx(row[other].item(), abs=1e-3)
                assert entry.rank == 1 + (row > row[other]).sum()
        chosen = [
            found[token].logprob for token, found in zip(sample.token_ids, sample.logprobs, strict=True)
        ]
        assert sample.cumulative_logprob == pytest.approx(sum(chosen))


@pytest.mark.parametrize(
    "rules",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.7, "frequency_penalty": 0.6},
        {"frequency_penalty": -0.4},
        {"presence_penalty": 2.0, "allowed_token_ids": list(range(20))},
        {"logit_bias": {9: 6.0, PROMPT[0]: 6.0}, "repetition_penalty": 1.5, "presence_penalty": 0.5},
    ],
)
def test_processors_have_vllms_meaning_and_order(exact, reference, rules):
    params, tokens = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, **rules), []
    for _ in range(30):
        scores = logits_of(reference, PROMPT + tokens)[-1, :TOKENIZER_SIZE].tolist()
        for token, score in enumerate(scores):
            score += (params.logit_bias or {}).get(token, 0)
            if token in PROMPT + tokens:
                score = score / params.repetition_penalty if score > 0 else score * params.repetition_penalty
            score -= params.frequency_penalty * tokens.count(token) + params.presence_penalty * (
                token in tokens
            )
            scores[token] = score if token in (params.allowed_token_ids or [token]) else -math.inf
        tokens.append(scores.index(max(scores)))
    plain = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    neighbour, output = exact.generate([PROMPT, PROMPT], [plain, params])
    assert output.outputs[0].token_ids == tokens != neighbour.outputs[0].token_ids


def test_min_tokens_holds_back_the_end_token_exactly_that_long(exact):
    (sample,) = exact.generate(PROMPT, SamplingParams(min_tokens=5, logit_bias={EOS: 100}))[0].outputs
    assert (len(sample.token_ids), sample.token_ids.index(EOS), sample.finish_reason) == (6, 5, "stop")


@pytest.mark.parametrize(
    "rules", [{}, {"top_k": 6}, {"top_p": 0.7}, {"min_p": 0.1}, {"top_k": 9, "top_p": 0.8}]
)
def test_samples_follow_the_distribution(exact, reference, rules):
    ordered = (
        (logits_of(reference, PROMPT[:3])[-1, :TOKENIZER_SIZE].double() / 1.5)
        .softmax(0)
        .sort(descending=True)
    )
    chances = ordered.values[: rules.get("top_k")]
    chances = chances[chances >= rules.get("min_p", 0) * chances[0]]
    chances = chances[(chances.cumsum(0) - chances) / chances.sum() < rules.get("top_p", 2)]
    params = [SamplingParams(n=50, seed=seed, temperature=1.5, max_tokens=1, **rules) for seed in range(40)]
    outputs = exact.generate([PROMPT[:3]] * 40, params)
    drawn = Counter(sample.token_ids[0] for output in outputs for sample in output.outputs)

    seen = torch.tensor([drawn[token] for token in ordered.indices[: len(chances)].tolist()])
    assert seen.sum() == 2000
    due = 2000 * chances / chances.sum()
    common = due >= 5
    cells = [*zip(seen[common], due[common], strict=True), (seen[~common].sum(), due[~common].sum())]
    chi_squared = sum((count - mean) ** 2 / mean for count, mean in cells if mean)
    assert len(cells) > 3
    assert torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), chi_squared / 2) > 0.001


@pytest.mark.parametrize("ranks", [1, 2])
def test_more_adapters_than_slots_match_peft_beside_the_base_model(start, exact, tiny_llama, adapters, ranks):
    names = [None, *adapters, "a"]
    params = [SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, lora_name=name) for name in names]
    if ranks == 1:
        outputs = exact.generate([PROMPT] * len(names), params)
    else:
        with start(dtype="float32", tensor_parallel_size=ranks) as engine:
            outputs = engine.generate([PROMPT] * len(names), params)
    wanted = {name: reference_greedy(tiny_llama, [PROMPT], 12, adapters.get(name))[0] for name in set(names)}
    assert [output.outputs[0].token_ids for output in outputs] == [wanted[name] for name in names]
    assert len(set(map(tuple, wanted.values()))) == 4


def test_embedding_is_the_last_state_normalized_also_on_a_prefix_hit(exact, reference):
    with torch.no_grad():
        state = reference.model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    for size in (None, 10):
        wanted = torch.nn.functional.normalize(state[:size], dim=0).tolist()
        assert exact.embed(PROMPT, dimensions=size) == [pytest.approx(wanted, abs=1e-4)]
