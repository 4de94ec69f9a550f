"""Replay buffers that many actors and learners share."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from tensord import _native
from tensord._checks import integer
from tensord._devices import CPU, destination, device_name, device_number
from tensord._errors import BadType, BadValue
from tensord._keys import Key
from tensord._once import once
from tensord._tensordict import TensorDict
from tensord._waiting import native_timeout, within

if TYPE_CHECKING:
    from tensord._store import Store

# In the order of libtensord's numbers.
SAMPLERS = ("uniform", "prioritized", "without_replacement", "oldest")
REMOVERS = ("oldest", "lowest_priority")
_DONE, _REWARD, _STACK, _NEXT, _TRUNCATED = range(5)
_KEEP: Any = object()


def _number_of(option: str, choice: str, choices: Sequence[str]) -> int:
    if choice not in choices:
        raise BadValue(f"{option} must be one of {choices}, not {choice!r}")
    return choices.index(choice)


def _or_zero(option: str, value: Any) -> Any:
    """libtensord writes "none" as 0 and "as it is" as -1, so those cannot be passed."""
    if value is None or value is _KEEP:
        return 0 if value is None else -1
    if not value > 0:
        raise BadValue(f"{option} must be above 0, or None; not {value}")
    return value


def _limits(min_size: Any, samples_per_insert: Any, lead: Any) -> tuple[int, float, int]:
    return (
        _or_zero("min_size", 1 if min_size == 0 else min_size),
        _or_zero("samples_per_insert", samples_per_insert),
        _or_zero("lead", lead),
    )


class Writer(_native.Steps):
    """From `buffer.writer()`: one ordered stream of steps, or one for each environment."""

    def add(
        self, step: Any, mask: Any = None, priority: Any = None, timeout: float | None = None
    ) -> None:
        """Adds a step of each environment for which `mask` is true."""
        if timeout is None:
            return self._add(step, mask, priority)
        return within(timeout, self._add, step, mask, priority)

    def extend(
        self, steps: Any, mask: Any = None, priority: Any = None, timeout: float | None = None
    ) -> None:
        """Adds steps along the leading dimension, which comes before that of the environments."""
        within(timeout, self._extend, steps, mask, priority)

    def end_episode(self, mask: Any = None, timeout: float | None = None) -> None:
        """Cuts the episode off, as a truncation does, in each environment of `mask`."""
        within(timeout, self._end_episode, mask)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise BadType("a writer belongs to its process: pass the buffer, and call writer() there")


class ReplayBuffer(_native.Replay):
    """From `store.replay_buffer(name)` or `store[name]`."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise BadType("a replay buffer lives in a store: use store.replay_buffer(name)")

    @once
    def _writer(self) -> Writer:
        return self.writer()

    def writer(self, num_envs: int | None = None) -> Writer:
        """With `num_envs`, each step has that as its leading dimension."""
        return Writer(self, _or_zero("num_envs", num_envs))

    def add(self, row: Any, priority: Any = None, timeout: float | None = None) -> None:
        """Once this has returned, every process sees the row, even if this one is killed."""
        if timeout is None:
            return self._writer._add(row, None, priority)
        return within(timeout, self._writer._add, row, None, priority)

    def extend(self, rows: Any, priority: Any = None, timeout: float | None = None) -> None:
        """Adds the rows along the leading dimension, as consecutive steps."""
        within(timeout, self._writer._extend, rows, None, priority)

    def end_episode(self, timeout: float | None = None) -> None:
        """For the steps that this handle has added."""
        self._writer.end_episode(None, timeout)

    def sample(
        self,
        batch_size: int = 256,
        beta: float = 0.4,
        seed: int | None = None,
        length: int | None = None,
        pad: bool = False,
        timeout: float | None = None,
    ) -> TensorDict:
        """A private batch with `.ids`; with `length`, of windows that each lie in one episode."""
        steps = 0 if length is None else _or_zero("length", length)
        if timeout is None:
            return self._sample(batch_size, steps, pad, beta, seed)
        return within(timeout, self._sample, batch_size, steps, pad, beta, seed)

    def batches(
        self,
        batch_size: int = 256,
        device: Any = None,
        pin_memory: bool = False,
        *,
        beta: float = 0.4,
        seed: int | None = None,
        length: int | None = None,
        pad: bool = False,
        timeout: float | None = None,
    ) -> "_native.Stream":
        """Samples without end, drawn a few ahead. The iterator's `beta` can be changed."""
        options = batch_size, _or_zero("length", length), pad, beta, seed
        place = destination(device, pin_memory)
        return within(timeout, self._batches, *options, *place, native_timeout(timeout))

    def update_priorities(self, ids: Any, priorities: Any, timeout: float | None = None) -> None:
        """Updates for rows that have gone are ignored, and counted in `stats()`."""
        if isinstance(ids, TensorDict):
            raise BadType("update_priorities takes batch.ids, not the batch")
        within(timeout, self._prioritize, ids, priorities)

    def take(self, ids: Any, timeout: float | None = None) -> TensorDict:
        """These rows as they were added, with `.ids`, `.priorities` and `.previous`."""
        return within(timeout, self._take, ids)

    def rows(
        self, first_id: int = 0, count: int | None = None, timeout: float | None = None
    ) -> TensorDict:
        """Like `take`, for the oldest `count` rows whose id is `first_id` or more."""
        return within(timeout, self._rows, first_id, sys.maxsize if count is None else count)

    def set_limits(
        self,
        *,
        min_size: int | None = _KEEP,
        samples_per_insert: float | None = _KEEP,
        lead: int | None = _KEEP,
        timeout: float | None = None,
    ) -> None:
        """Changes those that are given, for every process. None lifts one."""
        within(timeout, self._limit, *_limits(min_size, samples_per_insert, lead))

    def empty(self, timeout: float | None = None) -> None:
        """Removes every row. Keys and shapes stay as they are."""
        within(timeout, self._empty)

    def stats(self, timeout: float | None = None) -> dict[str, Any]:
        """Counts of rows, who waits, and the limits."""
        stats = within(timeout, self._stats)
        return stats | {
            key: stats[key] or None for key in ("min_size", "samples_per_insert", "lead")
        }

    @once
    def settings(self) -> dict[str, Any]:
        """What the buffer was made with, and cannot change."""
        given = self._settings()
        return given | {
            "sampler": SAMPLERS[given["sampler"]],
            "remover": REMOVERS[given["remover"]],
            "max_samples": given["max_samples"] or None,
            "device": device_name(given["device"]),
        }

    def __len__(self) -> int:
        length: int = self._stats()["length"]
        return length

    def __bool__(self) -> bool:
        return True  # even with no rows

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise BadType(
            "a replay buffer lives in a daemon, so a pickle of it would not hold its rows: use "
            "store.save(buffer, path) instead. multiprocessing does pass buffers"
        )

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.settings.items())
        return f"ReplayBuffer({settings})"


def replay_buffer(
    store: "Store",
    name: str | None,
    capacity: int = 1_000_000,
    like: Any = None,
    sampler: str = "uniform",
    alpha: float = 0.6,
    min_size: int | None = None,
    samples_per_insert: float | None = None,
    done_keys: Iterable[Key] | None = None,
    device: Any = None,
    exist_ok: bool = False,
    frame_stack: Mapping[Key, int] | None = None,
    next_keys: Mapping[Key, Key] | None = None,
    n_step: int = 1,
    gamma: float = 0.99,
    *,
    eps: float = 1e-8,
    remover: str = "oldest",
    max_samples: int | None = None,
    lead: int | None = None,
    reward_key: Key | None = None,
    truncated_key: Key | None = None,
    seed: int | None = None,
    timeout: float | None = None,
) -> ReplayBuffer:
    """A buffer of `capacity` rows. `like`, or else the first row, fixes keys, shapes and dtypes."""
    capacity = integer("capacity", capacity)
    for option, given in {"frame_stack": frame_stack, "next_keys": next_keys}.items():
        if not isinstance(given or {}, Mapping):
            raise BadType(f"{option} must be a dict by key, not {given!r}")
    rules: list[tuple[int, Key | None, Key | None, int]] = []
    if done_keys is not None:
        named = [done_keys] if isinstance(done_keys, str) else done_keys
        rules += [(_DONE, key, None, 0) for key in (None, *named)]
    if reward_key is not None:
        rules.append((_REWARD, reward_key, None, 0))
    if truncated_key is not None:
        rules.append((_TRUNCATED, truncated_key, None, 0))
    rules += [(_STACK, key, None, frames) for key, frames in (frame_stack or {}).items()]
    rules += [(_NEXT, key, base, 0) for key, base in (next_keys or {}).items()]
    choices = _number_of("sampler", sampler, SAMPLERS), _number_of("remover", remover, REMOVERS)
    settings = capacity, *choices, _or_zero("max_samples", max_samples), n_step, alpha, eps, gamma
    limits = _limits(min_size, samples_per_insert, lead)
    rest = like, tuple(rules), seed, max(device_number(device), CPU), exist_ok
    return within(timeout, store._replay, name, settings, limits, *rest)
