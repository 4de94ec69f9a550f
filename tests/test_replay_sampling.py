"""What a replay buffer's samples hold, and how likely each is."""

import itertools

import numpy as np
import pytest
import tensordict
import torch

import tensord
from confinement import SMALL_PAGES, memory_touched
from replay_support import assert_in_proportion, numbered
from support import assert_clean_exit, start_daemon


def counts_in(ids, rows):
    return np.bincount(np.ravel(ids), minlength=rows)


def test_uniform_draws_are_even_and_a_seed_repeats_them(store):
    buffer = numbered(store, 150, 100, seed=1)
    assert_in_proportion(counts_in(buffer.sample(100_000)["n"] - 50, 100), np.ones(100))
    draws = [buffer.sample(20, seed=seed).ids.tolist() for seed in (5, 5, 6, None, None)]
    assert [draws.index(draw) for draw in draws] == [0, 0, 2, 3, 4]
    first, again = (
        [batch.ids.tolist() for batch in itertools.islice(buffer.batches(20, seed=5), 9)]
        for _ in range(2)
    )
    assert first == again
    assert len(set(map(tuple, first))) == 9


def test_a_buffer_that_keeps_up_windows_takes_rows_in_like_one_that_does_not(store):
    steps = np.arange(20_000)
    plain, windowed = (store.replay_buffer(None, 777) for _ in range(2))
    for buffer in (plain, windowed):
        buffer.extend({"n": steps[:5], "done": np.zeros(5, bool)})
    windowed.sample(1, length=2)
    for buffer in (plain, windowed):
        buffer.extend({"n": steps[5:], "done": steps[5:] % 10 == 9}, priority=steps[5:])
        assert buffer.rows().priorities.tolist() == steps[-777:].tolist()
    for length in (None, 4):
        first, second = (buffer.sample(5000, length=length, seed=1) for buffer in (plain, windowed))
        assert first.ids.tolist() == second.ids.tolist() == first["n"].tolist()
    assert (np.diff(first.ids) == 1).all()
    assert not first["done"][:, :-1].any()


@pytest.mark.parametrize(("length", "pad"), [(None, False), (3, False), (3, True)])
def test_a_window_is_as_likely_as_its_first_row(store, length, pad):
    buffer = store.replay_buffer(None, 100, sampler="prioritized", alpha=0.5, eps=1, seed=1)
    steps = np.arange(100)
    buffer.extend({"done": steps % 10 == 9}, priority=steps)
    firsts = buffer.sample(100_000, length=length, pad=pad).ids.reshape(100_000, -1)[:, 0]
    starts = steps % 10 < (8 if length and not pad else 10)
    assert starts[firsts].all()
    assert_in_proportion(counts_in(firsts, 100)[starts], (steps[starts] + 1) ** 0.5)


@pytest.mark.plain_build
@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_a_window_makes_no_pass_over_the_rows(folder, sampler):
    rows = 4_000_000

    def add_and_sample():
        buffer.extend({"done": np.zeros(8, bool)})
        buffer.sample(4, length=64)

    daemon = start_daemon(f"{folder}/s", under=SMALL_PAGES)
    try:
        with tensord.connect(daemon.socket) as store:
            buffer = store.replay_buffer(None, rows, sampler=sampler, seed=0)
            buffer.extend({"done": np.arange(rows) % 200 == 0})
            first, second = (memory_touched(store.pid, add_and_sample) for _ in range(2))
    finally:
        assert_clean_exit(daemon)
    assert first > 16 * rows  # a length's first use does make one
    # Any pass reads a byte a row or more. The rest is the pages around each window, and the stack.
    assert second < rows / 2


def test_a_late_update_is_ignored_and_counted(store):
    buffer = numbered(store, 4, sampler="prioritized")
    ids = buffer.sample(10).ids
    buffer.extend({"n": np.arange(4, 8)}, priority=2)
    buffer.update_priorities(ids, 1000)
    assert buffer.rows().priorities.tolist() == [2] * 4
    assert buffer.stats()["stale_updates"] == 10


def test_extreme_priorities_leave_no_trace(store):
    options = {"sampler": "prioritized", "alpha": 1, "eps": 0}
    buffer, fresh = numbered(store, 1000, **options), store.replay_buffer(None, 1000, **options)
    rng = np.random.default_rng(0)
    for _ in range(2000):
        buffer.update_priorities(rng.integers(0, 1000, 300), 10 ** rng.uniform(-320, 300, 300))
    assert np.isfinite(buffer.sample(1000).weights).all()
    priorities = np.arange(1000) % 5 * 1e-12
    buffer.update_priorities(np.arange(1000), priorities)
    fresh.extend({"n": np.arange(1000)}, priorities)
    batch, expected = (each.sample(50_000, beta=1, seed=1) for each in (buffer, fresh))
    assert (batch.ids == expected.ids).all()
    np.testing.assert_allclose(batch.weights, 1 / (batch.ids % 5), 1e-6)


def test_rows_that_all_have_no_priority_are_drawn_evenly(store):
    buffer = numbered(store, 10, sampler="prioritized", eps=0, seed=1)
    buffer.update_priorities(np.arange(10), 0)
    batch = buffer.sample(10_000)
    assert_in_proportion(counts_in(batch.ids, 10), np.ones(10))
    assert set(batch.weights) == {1}


def test_one_priority_for_each_window_passes_over_padding(store):
    buffer = numbered(store, 3, sampler="prioritized")
    buffer.end_episode()
    windows = buffer.sample(1, length=5, pad=True)
    buffer.update_priorities(windows.ids, [7])
    assert buffer.rows().priorities.tolist() == [7 if n in windows.ids else 1 for n in range(3)]
    assert buffer.stats()["stale_updates"] == 0


def test_autoreset_steps_are_left_out(store):
    buffer = store.replay_buffer(None, 500, next_keys={"next_obs": "obs"}, n_step=2, gamma=0.5)
    writer, lengths = buffer.writer(3), np.array([3, 4, 6])
    obs, previous_done = np.zeros(3, int), np.zeros(3, bool)
    for _ in range(60):  # as in gymnasium, the step after an end only resets
        following = np.where(previous_done, 0, obs + 1)
        done = following == lengths
        ends = {"terminated": done & (lengths != 4), "truncated": done & (lengths == 4)}
        step = {"obs": obs, "next_obs": following, "reward": np.where(previous_done, np.nan, 1)}
        writer.add(step | ends | {"length": lengths}, mask=~previous_done)
        obs, previous_done = following, done
    assert len(buffer) == 45 + 48 + 52
    windows = buffer.sample(2000, length=3)
    assert (np.diff(windows["obs"]) == 1).all()
    steps = windows["next_obs"] - windows["obs"]
    assert set(steps.flat) == {1, 2}
    assert (windows["reward"] == np.where(steps == 2, 1.5, 1)).all()
    has_terminated = (windows["next_obs"] == windows["length"]) & (windows["length"] != 4)
    assert (windows["discount"] == np.where(has_terminated, 0, 0.5**steps)).all()


def test_done_keys_and_a_reward_key_replace_the_usual_ones(store):
    options = {"done_keys": [("info", "over")], "reward_key": "gain", "n_step": 3, "gamma": 1}
    buffer = store.replay_buffer(None, 4, sampler="oldest", **options)
    gain = np.arange(8, dtype=np.float16).reshape(4, 2)
    buffer.extend({"gain": gain, "done": np.ones(4, bool), "info": {"over": [0, 1, 0, 0]}})
    batch = buffer.sample(4)
    assert batch["gain"].tolist() == [[2, 4], [2, 3], [10, 12], [6, 7]]
    assert batch["discount"].tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]


def test_each_frame_is_stored_once(store):
    frames = np.random.default_rng(0).integers(0, 256, (1504, 84, 84), np.uint8)
    buffer = store.replay_buffer(None, 500, frame_stack={"obs": 4}, next_keys={"next_obs": "obs"})
    for step in range(1500):
        buffer.add({"obs": frames[step : step + 4], "next_obs": frames[step + 1 : step + 5]})
    assert store.stats()["used_bytes"] < 500 * 8 * frames[0].nbytes / 4
    assert buffer.stats()["bytes"] < 500 * 8 * frames[0].nbytes / 7
    batch = buffer.sample(64)
    assert (batch["next_obs"] == frames[batch.ids[:, None] + np.arange(1, 5)]).all()


def test_an_extend_may_be_longer_than_the_buffer_and_its_ring(store):
    buffer = store.replay_buffer(None, 1000)
    numbers = np.arange(150_000).reshape(3, -1).T
    buffer.writer(3).extend({"n": numbers}, mask=numbers % 7 > 0)
    assert buffer.rows()["n"].tolist() == numbers[numbers % 7 > 0][-1000:].tolist()


def test_batches_lag_by_only_a_few_and_take_a_new_beta_at_once(store):
    buffer = numbered(store, 2, sampler="prioritized", alpha=1, eps=0)
    buffer.update_priorities([0, 1], [1, 4])
    batches = buffer.batches(64, beta=0)
    for beta in [0] * 8 + [0.5, 1]:
        batches.beta = beta
        batch = next(batches)
        assert (batch.weights == np.where(batch.ids, 0.25**beta, 1)).all()
    with pytest.raises(ValueError, match="beta"):
        batches.beta = -1
    assert batches.beta == 1
    assert 10 < buffer.stats()["sampled"] / 64 <= 14
    buffer.extend({"n": [2, 3]})
    assert all(batch.ids.min() >= 2 for batch in itertools.islice(batches, 4, 20))


@pytest.mark.parametrize(
    "options", [{"samples_per_insert": 2}, {"max_samples": 2}, {"sampler": "without_replacement"}]
)
def test_batches_that_use_something_up_are_not_drawn_ahead(store, options):
    buffer = numbered(store, 100, **options)
    for taken, _ in enumerate(itertools.islice(buffer.batches(10), 12), 1):
        assert buffer.stats()["sampled"] == 10 * taken


def test_emptying_discards_batches_that_were_drawn_ahead(store):
    buffer = numbered(store, 10)
    batches = buffer.batches(4)
    assert len(list(itertools.islice(batches, 9))) == 9
    store["replay"].empty()
    with pytest.raises(ValueError, match="empty"):
        next(batches)
    buffer.add({"n": 10})
    assert next(batches)["n"].tolist() == [10] * 4


def test_a_batch_is_private(store):
    buffer = numbered(store, 4)
    for batch in (buffer.sample(9), buffer.rows(), buffer.take([1]), next(buffer.batches(9))):
        batch.fill_("n", -1)
    assert buffer.rows()["n"].tolist() == [0, 1, 2, 3]


def test_torch_leaves_and_tensordicts_go_in_and_out(torch_store):
    buffer = torch_store.replay_buffer(None, 9, sampler="prioritized", alpha=1, eps=0)
    buffer.add({"x": torch.zeros(2, dtype=torch.bfloat16), "next": {"reward": 0.0, "done": False}})
    numbers = torch.arange(1.0, 7, requires_grad=True)
    outcome = {"reward": numbers.double(), "done": numbers > 9}
    rows = tensordict.TensorDict({"x": numbers.expand(2, 6).T, "next": outcome}, [6])
    buffer.add(rows[0])
    buffer.extend(rows[1:4])
    buffer.extend(tensordict.lazy_stack(list(rows[4:])))
    buffer.update_priorities(torch.arange(1, 7), numbers[:, None] + 1)
    for length in (None, 2):
        batch = buffer.sample(30, beta=1, length=length)
        real = batch.as_tensordict()
        assert (real["x"].dtype, real["next", "reward"].dtype) == (torch.bfloat16, torch.float32)
        assert torch.equal(real["index"], batch.ids)
        assert (real["x"][..., 1] == batch.ids).all()
        assert (real["next", "reward"] == batch.ids).all()
        firsts = batch.ids[:, :1].expand(-1, 2) if length else batch.ids
        torch.testing.assert_close(real["priority_weight"], 1 / (firsts + 1))
