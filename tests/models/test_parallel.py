import itertools

import pytest

from bulkhead.errors import InvalidArgument
from bulkhead.models.parallel import Share


def test_shares_cover_a_size_once_and_none_is_empty():
    for size, ranks in itertools.product([*range(8, 300), 11008, 50257], range(1, 9)):
        shares = [Share(rank, ranks).of(size) for rank in range(ranks)]
        assert all(shares)
        assert list(itertools.chain(*shares)) == list(range(size))


def test_each_query_head_is_on_one_rank_with_its_kv_head():
    for kv_heads, group in itertools.product(range(1, 9), range(1, 6)):
        heads = kv_heads * group
        for ranks in range(1, heads + 1):
            shares = [Share(rank, ranks).heads(heads, kv_heads) for rank in range(ranks)]
            assert [head for queries, _ in shares for head in queries] == list(range(heads))
            for queries, kv in shares:
                per_kv = len(queries) // len(kv)
                assert [kv[at // per_kv] for at in range(len(queries))] == [head // group for head in queries]


def test_more_ranks_than_heads_are_refused(config_of):
    config_of("llama").check_ranks(6)
    with pytest.raises(InvalidArgument, match=r"tensor_parallel_size is 7.*6 attention heads.*at most 6"):
        config_of("llama").check_ranks(7)
