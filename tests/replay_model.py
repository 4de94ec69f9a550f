"""A brute-force replay buffer, and random histories that a real one must agree with it on."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

GAMMA, ALPHA, EPS, FRAMES = 0.5, 0.7, 0.01, 3
WRITERS = (None, None, 1, 3)  # their num_envs

# The key of each part of a step.
LAYOUTS = {
    "gymnasium": {key: key for key in ("obs", "next_obs", "reward", "terminated", "truncated")},
    "done only": {key: key for key in ("obs", "next_obs", "reward", "done")},
    "torchrl": {"obs": ("seen", "pixels"), "next_obs": ("next", "seen", "pixels")}
    | {key: ("next", key) for key in ("reward", "done", "terminated", "truncated")},
}

CHOICES = {
    "capacity": [12, 1, 2, 5, 40],
    "sampler": ["uniform", "prioritized"] * 2 + ["without_replacement", "oldest"],
    "remover": ["oldest", "lowest_priority"],
    "max_samples": [None, None, None, 1, 3],
    "n_step": [1, 2, 4],
    "layout": list(LAYOUTS),
    "stacks": [False, True],
    "shares_next": [False, True],
    "has_like": [False, True],
    "seed": range(10_000),
}


@dataclass
class Row:
    values: dict
    priority: float
    episode: list  # the ids of all its steps, live or not
    samples: int = 0


@dataclass
class Model:
    settings: SimpleNamespace
    rows: dict = field(default_factory=dict)  # by id, oldest first
    episodes: dict = field(default_factory=dict)  # by writer and environment
    seen: set = field(default_factory=set)  # in this round without replacement
    added: int = 0
    stale_updates: int = 0

    def add(self, stream, values, priority):
        by_priority = self.settings.remover == "lowest_priority"
        if len(self.rows) == self.settings.capacity:
            del self.rows[min(self.rows, key=lambda n: (by_priority * self.rows[n].priority, n))]
        if priority is None:
            matters = by_priority or self.settings.sampler == "prioritized"
            priority = max((row.priority for row in self.rows.values() if matters), default=1)
        self.episodes.setdefault(stream, []).append(self.added)
        self.rows[self.added] = Row(values, priority, self.episodes[stream])
        self.added += 1
        if values["done"]:
            del self.episodes[stream]

    def run_from(self, first, most):
        episode = self.rows[first].episode
        steps = episode[episode.index(first) :][:most]
        return steps[: [*(step in self.rows for step in steps), False].index(False)]

    def previous(self, number):
        episode = self.rows[number].episode
        before = [-1, *episode][episode.index(number)]
        return before if before in self.rows else -1

    def sampled(self, number):
        steps = [self.rows[n].values for n in self.run_from(number, self.settings.n_step)]
        if self.settings.n_step == 1:
            return steps[0]
        is_terminal = steps[-1]["done" if self.settings.layout == "done only" else "terminated"]
        return steps[-1] | {
            "obs": steps[0]["obs"],
            "action": steps[0]["action"],
            "reward": sum(GAMMA**k * step["reward"] for k, step in enumerate(steps)),
            "discount": 0 if is_terminal else GAMMA ** len(steps),
        }

    def weight(self, number, starts, beta):
        chances = {n: (self.rows[n].priority + EPS) ** ALPHA for n in starts}
        return (min(chances.values()) / chances[number]) ** beta


class History:
    """Does each thing to both. `place` turns an array into what the real writers are given."""

    def __init__(self, store, settings, device=None, place=lambda array: array):
        self.settings = given = SimpleNamespace(**settings)
        self.rng, self.place, self.stacks = np.random.default_rng(given.seed), place, {}
        self.keys = LAYOUTS[given.layout] | {"action": "action"}
        self.buffer = store.replay_buffer(
            None,
            given.capacity,
            self.nested(self.step(None)) if given.has_like else None,
            given.sampler,
            ALPHA,
            device=device,
            frame_stack={self.keys["obs"]: FRAMES} if given.stacks else None,
            next_keys={self.keys["next_obs"]: self.keys["obs"]} if given.shares_next else None,
            n_step=given.n_step,
            gamma=GAMMA,
            eps=EPS,
            remover=given.remover,
            max_samples=given.max_samples,
            seed=given.seed,
        )
        if given.sampler == "oldest":
            given.max_samples = given.max_samples or 1
        self.is_distinct = given.sampler in ("without_replacement", "oldest")
        self.model = Model(given)
        self.writers = [self.buffer.writer(count) for count in WRITERS]

    def play(self, turns):
        actions = {self.write: 16, self.end_episode: 2, self.update: 3, self.sample: 6}
        actions |= {self.windows: 4, self.read: 2, self.empty: 0.3, self.replace_writer: 0.5}
        chances = np.array(list(actions.values()))
        self.write()
        for action in self.rng.choice(list(actions), turns, p=chances / chances.sum()):
            action()
        self.read()

    def step(self, stream):
        """Frames have few values, so that unrelated ones are often equal."""
        rng = self.rng
        obs, following = rng.integers(0, 2, (2, FRAMES, 5), np.uint8)
        if rng.random() < 0.8:
            obs = self.stacks.get(stream, obs[[0] * FRAMES])
            following = np.concatenate([obs[1:], following[:1]])
        self.stacks[stream] = following
        terminated, truncated = rng.random(2) < 0.08
        return {
            "obs": obs,
            "next_obs": following,
            "action": rng.integers(0, 1 << 40, 2),
            "reward": np.float32(rng.integers(-8, 8)),
            "terminated": terminated,
            "truncated": truncated,
            "done": terminated | truncated,
        }

    def nested(self, values, place=lambda array: array):
        tree = {}
        for part, key in self.keys.items():
            *path, last = [key] if isinstance(key, str) else key
            branch = tree
            for name in path:
                branch = branch.setdefault(name, {})
            branch[last] = place(values[part])
        return tree

    def pick_writer(self):
        number = int(self.rng.integers(len(WRITERS)))
        return number, self.writers[number], (WRITERS[number],) if WRITERS[number] else ()

    def mask(self, shape):
        return np.array(self.rng.random(shape) < 0.7) if self.rng.random() < 0.5 else None

    def write(self):
        number, writer, shape = self.pick_writer()
        extends = self.rng.random() < 0.4
        shape = (int(self.rng.integers(1, 9)), *shape) if extends else shape
        mask, steps = self.mask(shape), []
        priorities = np.array(self.rng.integers(0, 4, shape)) if self.rng.random() < 0.6 else None
        for at in np.ndindex(shape):
            stream = number, at[-1] if WRITERS[number] else 0
            steps.append(self.step(stream))
            if mask is None or mask[at]:
                self.model.add(stream, steps[-1], None if priorities is None else priorities[at])
        columns = {
            part: np.reshape([step[part] for step in steps], shape + value.shape)
            for part, value in steps[0].items()
        }
        tree = self.nested(columns, self.place)
        (writer.extend if extends else writer.add)(tree, mask, priorities)

    def end_episode(self):
        number, writer, shape = self.pick_writer()
        mask = self.mask(shape)
        writer.end_episode(mask)
        for environment in range(WRITERS[number] or 1):
            if mask is None or mask.flat[environment]:
                self.model.episodes.pop((number, environment), None)

    def replace_writer(self):
        number, _, _ = self.pick_writer()
        self.writers[number] = self.buffer.writer(WRITERS[number])
        for environment in range(WRITERS[number] or 1):
            self.model.episodes.pop((number, environment), None)

    def update(self):
        model = self.model
        ids = self.rng.integers(max(-1, model.added - 2 * self.settings.capacity), model.added, 6)
        priorities = self.rng.integers(0, 8, 6) / 2
        self.buffer.update_priorities(ids, priorities)
        for number, priority in zip(ids, priorities, strict=True):
            if number in model.rows:
                model.rows[number].priority = priority
            elif number >= 0:
                model.stale_updates += 1

    def empty(self):
        self.buffer.empty()
        self.model.rows.clear()

    def on_host(self, batch):
        """Its leaves by part, and whichever extras it has."""
        host, keys = batch.cpu(), self.keys | {"discount": "discount"}
        leaves = {part: host[key] for part, key in keys.items() if key in host}
        assert len(leaves) == len(list(host.keys(True, True)))
        names = "ids", "weights", "mask", "priorities", "previous"
        extras = {name: getattr(host, name) for name in names if hasattr(host, name)}
        return leaves, SimpleNamespace(**extras)

    def compare(self, leaves, at, expected):
        assert ("discount" in leaves) == ("discount" in expected)
        for part, leaf in leaves.items():
            assert leaf[at].tolist() == np.asarray(expected[part]).tolist(), (part, at)

    def read(self):
        model, live = self.model, list(self.model.rows)
        stats = self.buffer.stats()
        counts = stats["length"], stats["added"], stats["stale_updates"], stats["evicted_early"]
        assert counts == (len(live), model.added, model.stale_updates, 0)
        first = int(self.rng.integers(model.added + 2))
        chosen = self.rng.choice(live, 4).tolist() if live else []
        for batch, ids in [
            (self.buffer.rows(), live),
            (self.buffer.rows(first, 3), [number for number in live if number >= first][:3]),
            (self.buffer.take(chosen), chosen),
        ]:
            leaves, extras = self.on_host(batch)
            assert (batch.batch_size, extras.ids.tolist()) == ((len(ids),), ids)
            assert extras.priorities.tolist() == [model.rows[number].priority for number in ids]
            assert extras.previous.tolist() == [model.previous(number) for number in ids]
            for at, number in enumerate(ids):
                self.compare(leaves, at, model.rows[number].values)

    def check_weight(self, extras, at, number, starts, beta):
        assert hasattr(extras, "weights") == (self.settings.sampler == "prioritized")
        if hasattr(extras, "weights"):
            assert abs(extras.weights[at] / self.model.weight(number, starts, beta) - 1) < 1e-5

    def sample(self):
        model, most = self.model, self.settings.max_samples
        count, beta = int(self.rng.integers(1, 6)), self.rng.random()
        available = sum(most - row.samples if most else count for row in model.rows.values())
        if count > (len(model.rows) if self.is_distinct else available):
            with pytest.raises(ValueError, match=r"empty|give"):
                self.buffer.sample(count)
            return
        leaves, extras = self.on_host(self.buffer.sample(count, beta))
        ids = extras.ids.tolist()
        assert len(set(ids) if self.is_distinct else ids) == count
        if self.settings.sampler == "oldest":
            assert ids == list(model.rows)[:count]
        for at, number in enumerate(ids):
            self.compare(leaves, at, model.sampled(number))
            self.check_weight(extras, at, number, model.rows, beta)
            if self.settings.sampler == "without_replacement":
                if model.seen >= set(model.rows):
                    model.seen.clear()
                assert number not in model.seen
                model.seen.add(number)
            model.rows[number].samples += 1
            if not self.is_distinct and model.rows[number].samples == most:
                del model.rows[number]
        for number in ids if self.is_distinct else ():  # these are drawn all at once
            if model.rows[number].samples == most:
                del model.rows[number]

    def windows(self):
        model = self.model
        length = int(self.rng.integers(1, self.rng.choice([5, 14])))
        pad, beta = self.rng.random() < 0.4, self.rng.random()
        runs = {number: model.run_from(number, length) for number in model.rows}
        valid = {first: run for first, run in runs.items() if pad or len(run) == length}
        if not valid or self.is_distinct or self.settings.max_samples:
            with pytest.raises(ValueError, match=r"empty|windows need|no episode|never"):
                self.buffer.sample(1, length=length, pad=pad)
            return
        # Enough that the rarest is expected twenty times.
        count = int(20 * sum(1 / model.weight(first, valid, 1) for first in valid))
        batch = self.buffer.sample(count, beta, length=length, pad=pad)
        leaves, extras = self.on_host(batch)
        assert batch.batch_size == (count, length)
        firsts, places, inverse = np.unique(extras.ids[:, 0], True, True)
        assert firsts.tolist() == list(valid)
        for array in (*leaves.values(), extras.ids):
            assert (array == array[places][inverse]).all()
        assert hasattr(extras, "mask") == pad
        assert not pad or (extras.mask == (extras.ids >= 0)).all()
        for at, run in zip(places, valid.values(), strict=True):
            assert extras.ids[at].tolist() == run + [-1] * (length - len(run))
            self.check_weight(extras, at, run[0], valid, beta)
            for step, number in enumerate(run):
                self.compare(leaves, (at, step), model.sampled(number))
            assert not any(leaf[at, len(run) :].any() for leaf in leaves.values())
