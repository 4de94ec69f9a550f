"""What a client does. Each action checks its own results against the ledger."""

from collections import deque
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler

import numpy as np

import tensord
from chaos import rows, world
from chaos.ledger import REFUSED, SEATS
from chaos.rows import Rows
from tensord._errors import DeviceError

BRIEFLY = 0.002  # for whatever a stopped client may rightly keep waiting
ACTIONS = []


def action(weight):
    def register(function):
        ACTIONS.extend([function] * weight)
        return function

    return register


def was_refused(timeout):
    """Otherwise the daemon was too slow to say, and the call may yet be carried out."""
    return "did not answer" not in str(timeout)


class Client:
    """All that a forked child inherits."""

    def __init__(self, shared):
        self.world, self.ledger = shared, shared.ledger
        self.store = store = tensord.connect(shared.socket)
        self.devices = shared.devices
        self.tables = {name: store[name] for name in world.TABLES}
        self.logs = {device: store[f"log {device}"] for device in self.devices}
        self.queue, self.ring = store["queue"], store["ring"]
        self.held = deque()

    def sit(self, seat, seed):
        self.seat, self.random = seat, np.random.default_rng(seed)
        self.streams = {}
        self.latest_items, self.late_items = [-1] * SEATS, 0

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def pick_table(self):
        return "large" if self.random.random() < 0.15 else "small"

    def hold(self, result):
        """Only the arrays are kept, and they must never change."""
        arrays = result.to_dict()
        self.held.append((arrays, np.array(arrays["tag"])))
        while len(self.held) > 8:
            check_held(*self.held.popleft())

    def scribble_and_hold(self, result):
        """A private result may be written to, which would show wherever it is not private."""
        for key, values in rows.make(result["tag"] + (1 << 62), 1).items():
            if key != "wide":
                result.update_({key: values})
        result["wide"] += 1 << 62
        self.hold(result)

    def read(self, name, take):
        """Checks that `take()` sees whole writes, and all that were done before it began."""
        register = self.ledger.tables[name]
        oldest = register.done.copy()
        result = take()
        found = Rows(result)
        found.check_whole_writes(oldest, register.begun)
        assert (found.place % SEATS == found.seat).all()
        return result, found.place


def check_held(arrays, tag):
    assert np.array_equal(Rows(arrays).tag, tag), "a held array has changed"


@action(6)
def assign(client):
    name = client.pick_table()
    with client.ledger.tables[name].writing(client.seat) as write:
        places, values = world.table_rows(name, client.seat, write)
        index = client.pick([places, slice(client.seat, None, SEATS)])
        client.tables[name][index] = values


@action(8)
def gather(client):
    name = client.pick_table()
    table = client.tables[name]
    index = client.random.integers(len(table), size=client.random.integers(1, 200))
    mask = client.random.random(len(table)) < 0.2
    take, expected = client.pick(
        [
            (lambda: table[index], index),
            (lambda: table[mask], np.flatnonzero(mask)),
            (lambda: tensord.cat([table[40:150], table[:40]]), np.roll(np.arange(150), -40)),
        ]
    )
    result, places = client.read(name, take)
    assert np.array_equal(places, expected), "these are other rows than were asked for"
    client.scribble_and_hold(result)


@action(8)
def load_batch(client):
    name = client.pick_table()
    if name not in client.streams:
        seed = int(client.random.integers(1 << 30))
        client.streams[name] = iter(client.store.loader(name, 37, shuffle=True, seed=seed)), []
    batches, seen = stream = client.streams.pop(name)  # an interrupted pass is given up
    try:
        batch, places = client.read(name, lambda: next(batches))
    except StopIteration:
        assert sorted(seen) == list(range(len(client.tables[name]))), "not each row once"
        return
    assert np.array_equal(places, batch.ids)
    seen.extend(places)
    client.streams[name] = stream
    client.scribble_and_hold(batch)


@action(5)
def put(client):
    device = client.pick(client.devices)
    with client.ledger.names[device].writing(client.seat) as write:
        data = world.own_rows(client.seat, write)
        client.store.put(f"{device} {client.seat}", *data, device=device)


@action(6)
def get(client):
    device, seat = client.pick(client.devices), client.random.integers(SEATS)
    register = client.ledger.names[device]
    oldest = register.done.copy()
    found = client.store[f"{device} {seat}"]
    if client.random.random() < 0.3:
        found = ForkingPickler.loads(ForkingPickler.dumps(found[np.arange(len(found))]))
        if "seconds ago" in repr(found):
            return  # this client was stopped for longer than a ticket lasts
    found = found.cpu()
    world.check_own(found, seat, oldest, register.begun)
    client.hold(found)


@action(2)
def create_once(client):
    store, seat = client.store, client.seat
    if client.random.random() < 0.5:
        with suppress(KeyError):
            del store["cached"]
    try:
        found = store.get_or_create(
            "cached", lambda: store.tensordict(*world.own_rows(seat, 8)), timeout=BRIEFLY
        )
    except tensord.Timeout:
        return
    world.check_own(found, Rows(found).seat[0], [8] * SEATS, [8] * SEATS)
    client.hold(found)


@action(7)
def enqueue(client):
    history, seat = client.ledger.queue, client.seat
    device = client.pick(client.devices)
    try:
        with history.appending(seat, 1) as [write]:
            item, batch_size = world.own_rows(seat, int(write))
            if client.random.random() < 0.5:
                item = client.store.tensordict(item, batch_size, device=device)
            client.queue.put(item, batch_size, timeout=BRIEFLY)
    except tensord.Timeout as timeout:
        if was_refused(timeout):
            history.outcome[seat, write] = REFUSED


@action(8)
def dequeue(client):
    history = client.ledger.queue
    history.unfinished_gets[client.seat] += 1
    try:
        item = client.queue.get(timeout=BRIEFLY)
    except (tensord.Timeout, tensord.Deserted) as error:
        history.unfinished_gets[client.seat] -= was_refused(error)
        return
    except DeviceError:  # the item stays for another
        assert client.devices != client.world.devices
        history.unfinished_gets[client.seat] -= 1
        return
    item = item.cpu()
    found = Rows(item)
    seat, write = found.seat[0], found.write[0]
    history.take(seat, write)
    history.unfinished_gets[client.seat] -= 1
    # An item may be overtaken while it is being given back: by a get that was cut off, or by a
    # process without its GPU.
    client.late_items += write < client.latest_items[seat]
    if "cuda" not in client.world.devices:
        assert client.late_items <= history.unfinished_gets.sum(), "items are out of order"
    client.latest_items[seat] = max(write, client.latest_items[seat])
    world.check_own(item, seat, [write] * SEATS, [write] * SEATS)
    client.hold(item)


@action(8)
def log(client):
    device = client.pick(client.devices)
    count = client.pick([1, 1, 1, 5, 300])
    with client.ledger.logs[device].appending(client.seat, count) as writes:
        tags = rows.tags(client.seat, writes, 0)
        if count == 1:
            client.logs[device].add(rows.make(tags[0], world.LOG_WIDTH))
        else:
            client.logs[device].extend(rows.make(tags, world.LOG_WIDTH))
    batch = client.logs[device].sample(20).cpu()
    found = Rows(batch)
    assert (found.write < client.ledger.logs[device].begun[found.seat]).all()
    client.scribble_and_hold(batch)


@action(8)
def step(client):
    """Into a ring so small that rows are replaced while samples copy them."""
    with client.ledger.ring.appending(client.seat, client.random.integers(2, 12)) as writes:
        priorities = client.random.random(len(writes))
        client.ring.end_episode()  # the extend before may have been interrupted
        client.ring.extend(world.ring_steps(client.seat, writes), priorities)


@action(8)
def sample(client):
    ring, way = client.ring, client.random.integers(10)
    if way < 2:
        with suppress(ValueError):  # single steps may be all that there is
            windows = world.check_ring_steps(ring.sample(5, length=2))
            assert (np.diff(windows.tag) == 1 << rows.WRITE_SHIFT).all(), "a window has a gap"
            assert (windows.write[:, 0] % 11 != 10).all(), "a window crosses an episode's end"
        return
    if "ring" not in client.streams:
        client.streams["ring"] = ring.batches(16)
    batch = next(client.streams["ring"]) if way < 6 else ring.sample(300 if way == 9 else 8)
    world.check_ring_steps(batch)
    assert ((batch.weights > 0) & (batch.weights <= 1)).all()
    ring.update_priorities(batch.ids, client.random.random(len(batch)))
    client.hold(batch)


@action(1)
def save_own(client):
    """Others load the file at any moment, so it must be replaced whole."""
    with client.ledger.names["file"].writing(client.seat) as write:
        data = client.store.tensordict(*world.own_rows(client.seat, write))
        client.store.save(data, client.world.file_of(client.seat))


@action(2)
def load_other(client):
    seat, register = client.random.integers(SEATS), client.ledger.names["file"]
    oldest = register.done.copy()
    found = client.store.load(f"loaded {client.seat}", client.world.file_of(seat))
    world.check_own(found, seat, oldest, register.begun)
    client.hold(found)


@action(1)
def snapshot(client):
    """Of what others are writing meanwhile."""
    store, name = client.store, client.pick(["small", "small", "ring", "ring", "large"])

    def save_and_load():
        path = client.world.file_of(f"copy {client.seat}")
        store.save(name, path)
        return store.load(f"loaded {client.seat}", path)

    if name == "ring":
        assert len(world.check_ring_steps(save_and_load().rows()).tag) == world.RING_ROWS
    else:
        client.read(name, save_and_load)


def wait_for_ever(client):
    """One of each kind of call that waits for another client."""
    store = client.store

    def overfill():
        queue = store.queue(None, maxsize=1)
        for _ in range(2):
            queue.put({"x": 1})

    def outrun():
        buffer = store.replay_buffer(None, 10, samples_per_insert=1, lead=1)
        for _ in range(10):
            buffer.add({"x": 1})

    client.pick(
        [
            lambda: store.get("never", timeout=1e6),
            lambda: store.get("small", newer_than=1 << 60, timeout=1e6),
            lambda: store.queue(None).get(),
            lambda: store.replay_buffer(None, 10, min_size=5).sample(1),
            lambda: next(store.replay_buffer(None, 10, min_size=5).batches(1)),
            overfill,
            outrun,
        ]
    )()
    raise AssertionError("a call returned that had nothing to return")
