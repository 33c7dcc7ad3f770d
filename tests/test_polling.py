import pytest

from bulkhead.polling import wait_until


def test_the_first_true_value_is_the_answer():
    assert wait_until(iter([None, [], [3], [4]]).__next__) == [3]


def test_a_wait_ends_at_its_deadline_and_says_what_for():
    with pytest.raises(TimeoutError, match=r"waited 0\.05 s for the ranks"):
        wait_until(lambda: False, 0.05, "the ranks")
