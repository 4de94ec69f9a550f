"""What the replay buffers for TorchRL and Stable-Baselines3 have in common."""

import os
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensord import _checkpoint
from tensord._replay import ReplayBuffer, Writer
from tensord._store import Store, connect

StoreOrSocket = Store | str | os.PathLike[str] | None


def _arrive(cls: type["DropIn"], state: dict[str, Any], buffer: ReplayBuffer) -> "DropIn":
    arrived = cls.__new__(cls)
    arrived._set_attributes(state)
    arrived.buffer = buffer
    return arrived


class DropIn:
    """`pickle` copies one with its rows, and `multiprocessing` shares it."""

    buffer: ReplayBuffer
    _writing: tuple[int, Writer] | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        ForkingPickler.register(cls, lambda own: (_arrive, (cls, own._attributes(), own.buffer)))

    def _open(self, store: StoreOrSocket, name: str | None, exist_ok: bool, **options: Any) -> None:
        store = store if isinstance(store, Store) else connect(store)
        self.buffer = store.replay_buffer(name, exist_ok=exist_ok, **options)
        self._options = options

    def _writer(self, num_envs: int) -> Writer:
        if self._writing is None or self._writing[0] != num_envs:
            self._writing = num_envs, self.buffer.writer(num_envs)
        return self._writing[1]

    def _attributes(self) -> dict[str, Any]:
        """Those that mean the same in another process."""
        return {
            key: value for key, value in vars(self).items() if key not in ("buffer", "_writing")
        }

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)

    def _save(self) -> dict[str, Any]:
        return {"pieces": _checkpoint.save(self.buffer)}

    def _restore(self, saved: dict[str, Any]) -> None:
        _checkpoint.check(self.buffer, saved["pieces"])
        self.buffer.empty()
        _checkpoint.restore(self.buffer, saved["pieces"])

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._attributes(), self._save()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        attributes, saved = state
        self._set_attributes(attributes)
        self._open(None, None, False, **self._options)
        self._restore(saved)
