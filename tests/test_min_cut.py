import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tiers import portion
from workbench._min_cut import Choices

KEYS = range(6)
groups = st.none() | st.lists(st.sampled_from(KEYS), max_size=3)
charges = st.tuples(st.integers(0, 9) | st.integers(0, 2**70), groups, groups)


@given(st.lists(charges, max_size=14))
@settings(max_examples=portion(300))
def test_it_finds_the_smallest_of_the_cheapest_sets(charges):
    def cost(taken):
        return sum(
            amount
            for amount, chosen, spared in charges
            if (chosen is None or taken & set(chosen)) and (spared is None or set(spared) - taken)
        )

    choices = Choices()
    for amount, chosen, spared in charges:
        choices.charge(amount, chosen=chosen, spared=spared)
    every_set = (set(keys) for count in range(len(KEYS) + 1) for keys in itertools.combinations(KEYS, count))
    assert choices.cheapest() == min(every_set, key=cost)


def test_a_long_chain_is_cut_at_its_weakest_link():
    choices, length = Choices(), 20_000
    choices.charge(9, spared=[0])
    choices.charge(9, chosen=[length])
    for key in range(length):
        choices.charge(1 if key == 12_345 else 2, chosen=[key], spared=[key + 1])
    assert choices.cheapest() == set(range(12_346))
