"""Replay buffers against a brute-force model."""

from hypothesis import given, settings
from hypothesis import strategies as st

from replay_model import CHOICES, History


def test_any_history_gives_what_a_naive_buffer_would(store):
    @settings(max_examples=250)
    @given(st.fixed_dictionaries({key: st.sampled_from(each) for key, each in CHOICES.items()}))
    def check(chosen):
        History(store, chosen).play(60)

    check()
