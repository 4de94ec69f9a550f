"""Which ranks share a daemon, and steps that succeed or fail on all ranks together."""

import atexit
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from tensord._errors import BadValue, Deserted
from tensord._store import Store

T = TypeVar("T")

TIMEOUT = 600.0
_BUSY = None

# By the default group's id, and timeout. That group may be NCCL's, which carries no host memory.
_gloo_groups: dict[tuple[int, float], tuple[Any, Any]] = {}


@atexit.register
def _end_groups() -> None:
    """A gloo thread that frees a tensor while Python exits aborts the process.

    Dropping a group joins its threads, so nothing else may keep a reference to these.
    """
    while _gloo_groups:
        with suppress(ValueError):  # it has gone with the default group
            dist.destroy_process_group(_gloo_groups.popitem()[1][0])


os.register_at_fork(after_in_child=lambda: atexit.unregister(_end_groups))  # it has no threads


class Nodes:
    """A node is the ranks that use one daemon. Nodes are numbered by their lowest ranks."""

    def __init__(self, store: Store, group: Any, timeout: float, doing: str) -> None:
        if not dist.is_initialized():
            raise BadValue("call torch.distributed.init_process_group() first")
        if timeout is None or not 0 < timeout < math.inf:
            raise BadValue(f"timeout must be a finite number of seconds above 0, not {timeout}")
        self.doing, self._pulse = doing, min(1.0, timeout / 10)
        self._given, self._key = group, (id(dist.group.WORLD), timeout)
        if group is None and self._key not in _gloo_groups:
            with self.talking():
                made = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
            _gloo_groups[self._key] = made, dist.group.WORLD  # which keeps its id from reuse
        self.rank: int = dist.get_rank(self.group)
        if self.rank < 0:
            raise BadValue(f"rank {dist.get_rank()} is not in the group; only its members may call")
        by_daemon: dict[int, list[int]] = {}
        for rank, (daemon, theirs) in enumerate(self.gather((store._instance, doing))):
            if theirs != doing:
                raise BadValue(
                    f"every rank must make the same call, but rank {self.rank} is {doing}, "
                    f"and rank {rank} is {theirs}"
                )
            by_daemon.setdefault(daemon, []).append(rank)
        self.ranks = list(by_daemon.values())
        self.node = list(by_daemon).index(store._instance)
        self.leaders = [ranks[0] for ranks in self.ranks]

    @property
    def group(self) -> Any:
        return _gloo_groups[self._key][0] if self._given is None else self._given

    @contextmanager
    def talking(self) -> Iterator[None]:
        """Around calls of torch.distributed, which reports every loss as a RuntimeError."""
        try:
            yield
        except RuntimeError as error:
            raise Deserted(
                f"another rank has died or stopped answering while {self.doing}: {error}"
            ) from error

    def gather(self, own: Any) -> list[Any]:
        everyone = [None] * dist.get_world_size(self.group)
        with self.talking():
            dist.all_gather_object(everyone, own, self.group)
        return everyone

    def _check(self, failures: list[str]) -> None:
        for node, ranks in enumerate(self.ranks):
            for rank in ranks:
                if failures[rank]:
                    raise Deserted(
                        f"rank {rank}, on node {node}, failed while {self.doing}: {failures[rank]}"
                    )

    def together(self, step: Callable[[], T]) -> T:
        """If `step` raises on any rank, this raises on all, so that none is left waiting."""
        try:
            result = step()
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        self._check(self.gather(""))
        return result

    def patiently(self, step: Callable[[], T]) -> T:
        """The same for a step that may outlast the timeout, which then bounds only silence."""
        ended = threading.Event()
        failure = "it was interrupted"

        def report() -> list[str]:
            while True:
                reports = self.gather(failure if ended.wait(self._pulse) else _BUSY)
                if _BUSY not in reports:
                    return reports

        reporter = ThreadPoolExecutor(1)
        reports = reporter.submit(report)
        reporter.shutdown(wait=False)
        try:
            result = step()
            failure = ""
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            ended.set()
            reports.exception()  # the group is the caller's again once the reports have ended
            raise
        finally:
            ended.set()
        self._check(reports.result())
        return result
