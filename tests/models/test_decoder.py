import pytest

from tests.checkpoints import reference_model
from tests.models.ranks import Ranks, assert_matches
from tests.models.variants import VARIANTS


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_greedy_tokens_are_those_of_transformers(variant, name, ranks):
    # transformers gives a short sequence LongRoPE's short factors; those have a test of their own.
    lengths = (37,) if name.startswith("phi3-") else (37, 5)
    assert_matches(Ranks(variant(name), ranks), reference_model(variant(name)), lengths)


@pytest.mark.parametrize("ranks", [3, 4, 5, 6])
@pytest.mark.parametrize("name", ["llama-tied-biased", "gpt2", "phi3"])
def test_any_number_of_ranks_up_to_the_heads_gives_the_same(variant, name, ranks):
    assert_matches(Ranks(variant(name), ranks), reference_model(variant(name)), count=2)
