"""The named objects that clients share: making them, and auditing them once all have gone."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tensord
from chaos import rows
from chaos.ledger import DONE, REFUSED, SEATS, Ledger
from chaos.rows import Rows

# Rows of each seat, and their width. A write to the large one is a job for the daemon's workers.
TABLES = {"small": (48, 9), "large": (130, 4099)}
LOG_ROWS, LOG_WIDTH = 1 << 18, 3
RING_ROWS, RING_WIDTH, FRAME_BYTES = 64, 2050, 40


@dataclass
class World:
    socket: str
    folder: Path
    devices: tuple[str, ...]
    ledger: Ledger

    def file_of(self, seat):
        return self.folder / "files" / f"{seat}.tensord"


def table_rows(name, seat, write):
    """A seat's rows lie between those of the others."""
    count, width = TABLES[name]
    places = np.arange(count) * SEATS + seat
    return places, rows.make(rows.tags(seat, write, places), width)


def own_rows(seat, write):
    """What a seat keeps under its name. The size changes with each write."""
    count = 1 + write * 7919 % (3000 if write % 8 == 0 else 60)
    return rows.make(rows.tags(seat, write, np.arange(count)), 201), [count]


def check_own(result, seat, oldest, newest):
    found = Rows(result)
    assert (found.seat == seat).all()
    found.check_whole_writes(oldest, newest)
    _, [count] = own_rows(seat, int(found.write[0]))
    assert np.array_equal(found.place, np.arange(count))


def ring_steps(seat, writes):
    """Consecutive steps share frames, as an Atari game's do."""
    return _with_frames(rows.make(rows.tags(seat, writes, 0), RING_WIDTH), seat, writes)


def _with_frames(steps, seat, writes):
    times = (writes * SEATS + seat)[..., None] + SEATS * np.arange(4)
    frames = times[..., None].repeat(FRAME_BYTES // 8, -1)
    stacks = {"obs": frames[..., :3, :], "next_obs": frames[..., 1:, :]}
    return steps | stacks | {"done": writes % 11 == 10}


def check_ring_steps(batch):
    found = Rows(batch)
    for key, expected in _with_frames({}, found.seat, found.write).items():
        assert np.array_equal(batch[key], expected), f"{key} is another step's"
    return found


def create(world, fills_logs=False):
    store = tensord.connect(world.socket)
    for name, (count, width) in TABLES.items():
        places = np.arange(count * SEATS)
        store.put(name, rows.make(rows.tags(places % SEATS, 0, places), width), [len(places)])
    for device in world.devices:
        like = rows.make(0, LOG_WIDTH)
        log = store.replay_buffer(f"log {device}", LOG_ROWS, like, device=device)
        if fills_logs:
            with world.ledger.logs[device].appending(0, LOG_ROWS) as writes:
                log.extend(rows.make(rows.tags(0, writes, 0), LOG_WIDTH))
        for seat in range(SEATS):
            store.put(f"{device} {seat}", *own_rows(seat, 0), device=device)
    for seat in range(SEATS):
        store.save(f"cpu {seat}", world.file_of(seat))
    store.queue("queue", maxsize=12, producers=1 << 20)
    sharing = {"frame_stack": {"obs": 3}, "next_keys": {"next_obs": "obs"}}
    ring = store.replay_buffer("ring", RING_ROWS, sampler="prioritized", **sharing)
    with world.ledger.ring.appending(0, RING_ROWS) as writes:
        ring.extend(ring_steps(0, writes))


def _audit_queue(store, history):
    queue = store["queue"]
    for _ in range(queue.qsize()):
        item = Rows(queue.get(timeout=0).cpu())
        history.take(item.seat[0], item.write[0])
    lost = 0
    for seat in range(SEATS):
        outcomes = history.outcomes(seat)
        taken = history.taken[seat, : len(outcomes)] == 1
        assert not taken[outcomes == REFUSED].any(), "a put that timed out was delivered"
        lost += np.sum(~taken[outcomes == DONE])
    # An item is delivered at most once, so one goes with each consumer that was cut off in a get.
    assert lost <= history.unfinished_gets.sum(), f"{lost} items are lost"


def _audit_log(buffer, history):
    found = Rows(buffer.rows().cpu())
    added = buffer.stats()["added"]
    done = [np.flatnonzero(history.outcomes(seat) == DONE) for seat in range(SEATS)]
    assert sum(map(len, done)) <= added <= history.begun.sum()
    assert len(found.tag) == min(added, LOG_ROWS)
    for seat in range(SEATS):
        writes = found.write[found.seat == seat]
        assert (np.diff(writes) > 0).all(), f"seat {seat}'s rows are repeated or out of order"
        assert (writes < history.begun[seat]).all()
        oldest = writes.min(initial=history.begun[seat]) if added > LOG_ROWS else 0
        missing = np.setdiff1d(done[seat][done[seat] >= oldest], writes)
        assert not len(missing), f"rows {missing} of seat {seat} are lost"


def audit(world):
    """Finds every write that was acknowledged, and then empties the store."""
    store, ledger = tensord.connect(world.socket), world.ledger
    for name, register in ledger.tables.items():
        found = Rows(store[name])
        assert np.array_equal(found.place, np.arange(len(found.place)))
        found.check_whole_writes(register.done, register.begun)
    for seat in range(SEATS):
        for name in (*world.devices, "file"):
            register = ledger.names[name]
            if name == "file":
                store.load(f"file {seat}", world.file_of(seat))
            check_own(store[f"{name} {seat}"].cpu(), seat, register.done, register.begun)
    _audit_queue(store, ledger.queue)
    for device in world.devices:
        _audit_log(store[f"log {device}"], ledger.logs[device])
    check_ring_steps(store["ring"].rows())
    for name in store:
        del store[name]
