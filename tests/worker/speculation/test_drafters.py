"""The proposers that run a model, on a rank in this process. The tests decide which drafts stand."""

import os
import socket
from itertools import accumulate
from unittest.mock import patch

import pytest
import torch

from bulkhead.errors import BulkheadError
from bulkhead.ipc.messages import Inspect, Load, NewSequence, RankInfo, Sampling, Step
from bulkhead.ipc.progress_board import ProgressBoard
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.parallel import Shard
from bulkhead.models.registry import open_model
from bulkhead.settings import parse_settings
from bulkhead.worker.speculation.proposer import DraftRequest
from bulkhead.worker.worker import Worker
from tests.checkpoints import TOKENIZER_SIZE, reference_greedy, write_checkpoint
from tests.engine.workloads import random_prompt
from tests.models.editing import edit_config
from tests.models.families import MODELS
from tests.models.mtp_heads import ReferenceHead
from tests.models.ranks import cpu_kernels, weight_bytes
from tests.sampled import sample
from tests.worker.self_check.made_up_rank import as_in_a_rank

LENGTH, BLOCKS = 64, 4
GREEDY = Sampling(0, 1, temperature=0)
BY_LOGITS = Sampling(0, 1, temperature=0, logit_bias=bytes(8))
"""A bias of 0, which the argmax index cannot apply."""


class Rank:
    def __init__(self, folder, **speculation):
        sizes = {"max_num_seqs": 2, "max_model_len": LENGTH, "num_state_slots": 2 * LENGTH, "threads": 1}
        given = {"model": folder, "device": "cpu", "dtype": "float32", "num_kv_blocks": 64, **sizes}
        settings = parse_settings(
            given | {"speculative_config": {"num_speculative_tokens": 3, **speculation}}
        )
        channel, host = socket.socketpair()
        with as_in_a_rank(), open(os.memfd_create("board")) as board, channel, host:
            worker = Worker(RankInfo(0, 1, 0, 1), ProgressBoard(board.fileno()), channel)
            worker.inspect(Inspect(settings, str(folder), draft_folder=str(speculation.get("model", ""))))
            self.groups = worker.load(Load("", TOKENIZER_SIZE)).cache_groups
        self.runner, self.proposer = worker.runner, worker.proposer

    def admit(self, row, blocks_of=None, drafter_position=0, rules=GREEDY):
        per_block = [sum(group.pages) for group in self.groups]
        pages = iter(range(1 + (row if blocks_of is None else blocks_of) * BLOCKS * sum(per_block), 1000))
        step = Step([], [], [], [], [])
        step.new_sequences = [NewSequence(row, rules, drafter_position=drafter_position)]
        for number, count in enumerate(per_block, row * len(per_block)):
            step.new_blocks.append((number, 0, [next(pages) for _ in range(BLOCKS * count)]))
        self.proposer.update(step)
        self.runner.admit(step.new_sequences, step.new_blocks)

    def compute(self, *chunks):
        """A position and tokens for each row. The recurrent state after every token is kept."""
        counts = [len(tokens) for _, tokens in chunks]
        step = Step(list(range(len(chunks))), [at for at, _ in chunks], counts, [0] * len(chunks), [])
        for row, ((at, tokens), first) in enumerate(zip(chunks, accumulate(counts, initial=0), strict=False)):
            step.tokens += tokens
            step.state_sources.append(at and row * LENGTH + at)
            step.state_targets |= {
                first + index: row * LENGTH + at + index + 1 for index in range(len(tokens))
            }
        self.runner.run(step, self.proposer.observe)

    def propose(self, sequences, counts=(3, 3), catch_up_tokens=LENGTH, min_chance=0.0):
        requests = list(map(DraftRequest, range(len(sequences)), sequences, counts))
        return self.proposer.propose(requests, catch_up_tokens, min_chance)


WITH_HEADS = ["qwen3_5_text", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "deepseek_v32", "glm4_moe"]
WITH_HEADS += ["glm4_moe_lite", "glm_moe_dsa"]


@pytest.mark.parametrize("name", sample(WITH_HEADS, ["qwen3_5_moe", "deepseek_v3", "glm4_moe"]))
def test_an_mtp_heads_logits_and_drafts_are_those_of_plain_torch(tmp_path, name):
    reference, rank = ReferenceHead(tmp_path, name), Rank(tmp_path, method="mtp")
    sequences = [random_prompt(15), random_prompt(4, seed=1)]
    rank.admit(0)
    rank.admit(1, rules=BY_LOGITS)
    rank.compute((0, sequences[0][:9]), (0, sequences[1][:1]))
    rank.compute((9, sequences[0][9:-1]), (1, sequences[1][1:-1]))
    model, logits = rank.proposer.runner.model, []
    head = model.logits

    # The first row leaves before the second, whose state must then move up.
    for standing in ([0, 3], [2, 1], [1, 0]):
        logits.clear()
        with patch.object(
            model, "logits", lambda hidden: logits.append(head(hidden).clone()) or head(hidden)
        ):
            drafts = rank.propose(sequences, (2, 3))
        by_row = [torch.stack([each[0] for each in logits[:2]]), torch.stack([each[-1] for each in logits])]
        for tokens, draft, found in zip(sequences, drafts, by_row, strict=True):
            expected, expected_logits = reference.draft(tokens, len(found), TOKENIZER_SIZE)
            torch.testing.assert_close(found, expected_logits, atol=5e-4, rtol=5e-4)
            assert draft == expected
        rank.compute(
            *((len(each) - 1, [each[-1], *draft]) for each, draft in zip(sequences, drafts, strict=True))
        )
        for tokens, draft, count in zip(sequences, drafts, standing, strict=True):
            tokens += [*draft[:count], 7]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It has other heads than the tiny Llama, a window, a shorter context and less padding."""
    sizes = {"num_key_value_heads": 2, "vocab_size": 260, "max_position_embeddings": 48}
    return write_checkpoint(tmp_path_factory.mktemp("small"), "ministral", seed=1, **sizes)


@pytest.fixture(scope="module")
def rank(tiny_llama, small):
    return Rank(tiny_llama, model=small)


@pytest.mark.parametrize("rules", [GREEDY, BY_LOGITS], ids=["by the argmax index", "by logits"])
def test_a_draft_model_drafts_what_transformers_generates_whatever_stood(rank, small, rules):
    sequences = [random_prompt(15), random_prompt(1, seed=1)]
    rank.admit(0)
    rank.admit(1, rules=rules)
    for standing in ([0, 3], [3, 1], [2, 0]):
        drafts = rank.propose(sequences)
        assert drafts == reference_greedy(small, sequences, 3)
        assert list(map(rank.proposer.num_cached, (0, 1))) == list(map(len, sequences))
        for tokens, draft, count in zip(sequences, drafts, standing, strict=True):
            tokens += [*draft[:count], 7, 8]  # The second is from a step without drafts.


def test_a_draft_model_catches_up_within_its_budget_the_shortest_lag_first(rank, small):
    sequences = [random_prompt(30), random_prompt(5, seed=1)]
    expected = reference_greedy(small, sequences, 3)
    rank.admit(0)
    rank.admit(1)
    assert rank.propose(sequences, catch_up_tokens=20) == [[], expected[1]]
    assert rank.proposer.num_cached(0) == 15
    assert rank.propose(sequences[:1], catch_up_tokens=15) == expected[:1]
    # As after a swap or a prefix hit.
    rank.admit(1, blocks_of=0, drafter_position=28)
    assert rank.proposer.propose([DraftRequest(1, sequences[0], 3)], 2, 0.0) == expected[:1]


def test_a_draft_ends_with_the_draft_models_context_and_when_it_is_unlikely_to_stand(rank):
    rank.admit(0)
    rank.admit(1)
    assert list(map(len, rank.propose([random_prompt(46), random_prompt(48)]))) == [2, 0]
    rank.admit(0, rules=BY_LOGITS)
    assert list(map(len, rank.propose([random_prompt(5)], min_chance=0.9999))) == [1]


def test_a_draft_model_has_blocks_that_are_kept_beside_those_of_a_window(tmp_path, small):
    rank = Rank(write_checkpoint(tmp_path, "mistral"), model=small)
    assert [group.spec.first_needed(40) for group in rank.groups] == [0, 30]
    rank.admit(0)
    prompt = random_prompt(40)
    rank.propose([prompt[:20]])
    rank.compute((0, prompt[:-1]))
    assert rank.propose([prompt]) == reference_greedy(small, [prompt], 3)


def test_a_draft_model_is_int8_by_default_where_the_model_is_int16(tiny_llama, small):
    def size(dtype, **speculation):
        given = {"model": tiny_llama, "dtype": dtype, "speculative_config": {"model": small, **speculation}}
        definition = open_model(ConfigFiles(tiny_llama, draft=ConfigFiles(small)), parse_settings(given))
        return weight_bytes(definition.loader(Shard(0, 1), cpu_kernels()))

    assert (size("auto") == size("auto", quantization="int8")) == cpu_kernels().int16_is_faster
    assert size("auto", quantization="int16") > size("auto", quantization="int8")
    assert size("float32") > size("float32", quantization="int8")


def test_a_drafter_that_cannot_be_used_is_refused_with_the_cause(tiny_llama, tmp_path):
    MODELS["lfm2"].write(tmp_path / "recurrent")
    MODELS["glm4_moe"].write(tmp_path / "stripped")
    for folder, speculation, cause in [
        (tiny_llama, {"method": "mtp"}, "this model has no such head"),
        (tmp_path / "stripped", {"method": "mtp"}, "no weights for such a head .eh_proj is missing"),
        (
            tiny_llama,
            {"model": tmp_path / "recurrent"},
            "draft model cannot be used: it has recurrent layers",
        ),
    ]:
        with pytest.raises(BulkheadError, match=cause):
            Rank(folder, **speculation)
    edit_config(tmp_path / "stripped", hidden_size=64)
    with pytest.raises(BulkheadError, match=r"draft model cannot be used: .*stripped.* has shape"):
        Rank(tiny_llama, model=tmp_path / "stripped")
