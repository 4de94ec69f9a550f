"""Queues: order, back-pressure, broadcast, and the death of either end."""

import multiprocessing
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import tensord
from support import (
    MIB,
    freeze,
    python,
    used_becomes,
    wait_until,
    wait_until_asleep,
    wait_until_idle,
)
from tensord._errors import PastLimit, ReadOnly

OPEN = 'queue = tensord.connect(sys.argv[1])["queue"]\n'


def opened(store, code, *arguments):
    """A process that runs one line of code with the queue."""
    return python(OPEN + code, store.socket, *arguments)


def fill(queue, numbers):
    for number in numbers:
        queue.put({"n": number})


def numbers_in(items):
    return [int(item["n"]) for item in items]


def kill(store, process):
    """Returns once the daemon knows."""
    process.kill()
    process.wait()
    wait_until(lambda: process.pid not in [client["pid"] for client in store.stats()["clients"]])


def await_blocked(process):
    assert process.stdout.readline() == "\n"
    wait_until_asleep(process.pid)


def test_items_come_in_order_and_then_the_end(store):
    queue = store.queue("queue")
    fill(queue, range(5))
    queue.put({"n": np.array([5]), "in": {"x": np.ones((1, 3))}}, batch_size=[1])
    queue.finish()
    assert numbers_in(queue.get() for _ in range(5)) == list(range(5))
    (last,) = store["queue"]
    assert (last.batch_size, last["in", "x"].tolist()) == ((1,), [[1, 1, 1]])
    assert last.zero_()["n"] == 0
    assert list(queue) == []
    for call in (queue.get, lambda: queue.put({"n": 6})):
        with pytest.raises(tensord.Finished):
            call()


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_waits_run_out_and_change_nothing(store, timeout):
    queue = store.queue("queue", maxsize=2)
    with pytest.raises(tensord.Timeout, match="an item"):
        queue.get(timeout)
    fill(queue, [0, 1])
    before = store.stats()["used_bytes"]
    with pytest.raises(tensord.Timeout, match="room"):
        queue.put({"n": np.ones(MIB)}, timeout=timeout)
    used_becomes(store, before)
    assert queue.qsize() == 2
    queue.finish()
    assert numbers_in(queue) == [0, 1]


def test_a_timeout_of_zero_takes_what_is_there(store):
    queue = store.queue("queue")
    fill(queue, [0])
    queue.get()
    for number in range(50):
        queue.put({"n": number}, timeout=0)
        assert queue.get(timeout=0)["n"] == number


def test_a_full_queue_holds_its_producer_back(store):
    queue = store.queue("queue", maxsize=3)
    with opened(store, "[queue.put({'n': n}) for n in range(9)], queue.finish()") as producer:
        for number in range(6):
            wait_until(lambda: queue.qsize() == 3)
            wait_until_asleep(producer.pid)
            assert (queue.qsize(), queue.get()["n"]) == (3, number)
        assert numbers_in(queue) == [6, 7, 8]


def test_many_producers_and_consumers_pass_each_item_once(store):
    store.queue("queue", maxsize=2, producers=3)
    produce = "[queue.put({'n': n}) for n in range(int(sys.argv[2]), 900, 3)], queue.finish()"
    with ExitStack() as stack:
        consume = "print(*(item['n'] for item in queue))"
        consumers = [stack.enter_context(opened(store, consume)) for _ in range(3)]
        for first in range(3):
            stack.enter_context(opened(store, produce, first))
        taken = [np.array(each.stdout.readline().split(), int) for each in consumers]
    assert sorted(np.concatenate(taken)) == list(range(900))
    assert all((np.diff(got[got % 3 == first]) > 0).all() for got in taken for first in range(3))


def test_racing_timeouts_neither_lose_nor_repeat_an_item(store):
    queue = store.queue("queue", maxsize=1)

    def insist(call, *arguments):
        for attempt in range(10**6):
            with suppress(tensord.Timeout):
                return call(*arguments, timeout=attempt % 4 * 5e-5)

    with ThreadPoolExecutor(1) as pool:
        putting = pool.submit(lambda: [insist(queue.put, {"n": n}) for n in range(500)])
        assert numbers_in(insist(queue.get) for _ in range(500)) == list(range(500))
        putting.result()
    assert queue.qsize() == 0


def test_finishing_twice_counts_once_and_threads_count_each(store):
    queue = store.queue("queue", producers=2)
    queue.finish()
    queue.finish()
    with pytest.raises(tensord.Timeout):
        queue.get(0.01)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(queue.finish).result()
    assert list(queue) == []


PRODUCER = "[queue.put({'n': n, 'x': np.full(99_999, n)}) for n in (1, 2)], print(), input()"


def test_items_survive_their_producer_and_then_consumers_raise(store):
    queue = store.queue("queue")
    with opened(store, PRODUCER) as producer:
        producer.stdout.readline()
        kill(store, producer)
    store.tensordict({"x": np.zeros(99_999)})  # which would get any memory that had been freed
    assert [set(queue.get()["x"]) for _ in range(2)] == [{1}, {2}]
    for consumer in (queue, queue, store["queue"]):
        with pytest.raises(tensord.Deserted, match=f"pid {producer.pid}"):
            list(consumer)

    fill(queue, [3])  # in the dead one's place
    queue.finish()
    assert numbers_in(queue) == [3]


def test_a_death_wakes_a_consumer_and_the_other_producer_goes_on(store):
    queue = store.queue("queue", producers=2)
    with opened(store, PRODUCER) as producer, ThreadPoolExecutor(1) as pool:
        assert numbers_in([queue.get(), queue.get()]) == [1, 2]
        waiting = pool.submit(queue.get, 30)
        kill(store, producer)
        assert isinstance(waiting.exception(), tensord.Deserted)
    fill(queue, [3])
    queue.finish()
    assert queue.get()["n"] == 3
    with pytest.raises(tensord.Deserted):
        queue.get()


def test_a_producer_that_is_killed_while_it_waits_puts_nothing(store):
    queue = store.queue("queue", maxsize=1)
    with opened(store, "queue.put({'n': 1}), print(), queue.put({'n': 2})") as producer:
        await_blocked(producer)
        kill(store, producer)
    assert queue.get()["n"] == 1
    with pytest.raises(tensord.Deserted):
        queue.get()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_consumer_that_stops_waiting_takes_no_item(store, number):
    code = """
try:
    print(), queue.get()
except KeyboardInterrupt:
    print(queue.qsize()), input()
"""
    queue = store.queue("queue")
    with opened(store, code) as consumer:
        await_blocked(consumer)
        if number == signal.SIGKILL:
            kill(store, consumer)
        else:
            consumer.send_signal(number)
            assert consumer.stdout.readline() == "0\n"
        fill(queue, [1])
        assert queue.get(30)["n"] == 1


INTERRUPTED_CONSUMER = """
import signal
{setup}
try:
    print(), queue.get()
except KeyboardInterrupt:
    print(queue.qsize(), queue.get(0)["n"], queue.get(0)["n"])
"""


@pytest.mark.parametrize("subscribers", [None, 1])
def test_an_item_that_comes_with_an_interrupt_goes_back(store, subscribers):
    queue = store.queue("queue", subscribers=subscribers)
    with opened(store, INTERRUPTED_CONSUMER.format(setup="")) as consumer:
        consumer.stdout.readline()
        wait_until(lambda: store.stats()["waiters"])
        wait_until_asleep(consumer.pid)
        freeze(consumer)
        fill(queue, [1, 2])
        wait_until(lambda: queue.qsize() == 1)
        consumer.send_signal(signal.SIGINT)
        consumer.send_signal(signal.SIGCONT)
        assert consumer.stdout.readline() == "2 1 2\n"


def test_an_item_that_comes_while_an_interrupt_is_handled_goes_back(store):
    setup = """
def handle(*_):
    print(), input()
    raise KeyboardInterrupt
signal.signal(signal.SIGINT, handle)
"""
    queue = store.queue("queue")
    with opened(store, INTERRUPTED_CONSUMER.format(setup=setup)) as consumer:
        consumer.stdout.readline()
        wait_until(lambda: store.stats()["waiters"])
        consumer.send_signal(signal.SIGINT)
        consumer.stdout.readline()
        fill(queue, [1, 2])
        wait_until(lambda: queue.qsize() == 1)
        assert consumer.communicate("\n")[0] == "2 1 2\n"


def test_each_subscriber_gets_every_item_read_only_from_one_copy(store):
    queue = store.queue("queue", maxsize=2, subscribers=2)
    early, late = store["queue"], store["queue"]
    for number in range(2):
        queue.put({"n": number, "x": np.ones(MIB, np.uint8)})
    kept = [early.get(), early.get()]
    with pytest.raises(tensord.Timeout):  # for the one that has yet to join
        queue.put({"n": 2}, timeout=0.01)
    kept += [late.get(), late.get()]
    assert numbers_in(kept) == [0, 1, 0, 1]
    assert store.stats()["used_bytes"] < 3 * MIB
    assert not kept[0]["x"].flags.writeable
    with pytest.raises(ReadOnly):
        kept[0].zero_()
    with pytest.raises(PastLimit, match="subscribers=2"):
        queue.get()
    fill(queue, [2])
    queue.finish()
    assert numbers_in(late) == numbers_in(early) == [2]


def test_a_dead_subscriber_is_dropped(store):
    queue = store.queue("queue", maxsize=2, subscribers=2)
    survivor = store["queue"]
    fill(queue, [0])
    with opened(store, "queue.get(), print(), input()") as doomed, ThreadPoolExecutor(1) as pool:
        doomed.stdout.readline()
        filling = pool.submit(fill, queue, range(1, 9))
        assert numbers_in(survivor.get() for _ in range(3)) == [0, 1, 2]
        with pytest.raises(tensord.Timeout):
            survivor.get(0.02)
        kill(store, doomed)
        assert numbers_in(survivor.get() for _ in range(6)) == list(range(3, 9))
        filling.result()
    del survivor
    with pytest.raises(tensord.Deserted, match="every subscriber"):
        fill(queue, [9])


def test_whole_private_results_are_passed_and_all_else_is_copied(store):
    queue = store.queue("queue")
    named = store.put("data", {"x": np.ones((8, 1000))}, [8])
    sent = named.clone()
    queue.put(sent)
    queue.get()
    for item, is_passed in [
        (named[[1, 2]], True),
        (named.clone(), True),
        (next(iter(store.loader("data", 2))), True),
        (named.clone()[:2], False),
        (named.clone()[:], False),
        (store.zeros(named[0], [8]).fill_("x", 1), False),
        (sent, False),
        (named[:2], False),
        (named, False),
    ]:
        queue.put(item)
        item.fill_("x", 2)
        assert set(queue.get()["x"].flat) == {2 if is_passed else 1}
        item.fill_("x", 1)


def test_lazy_stacks_and_unbatched_entries_pass(store):
    queue = store.queue(None)
    rows = [store.tensordict({"x": np.ones(size)}) for size in (1, 2)]
    queue.put(tensord.lazy_stack(rows))
    queue.put({"x": np.ones(2), "names": tensord.UnbatchedTensor(np.arange(3))}, [2])
    assert [member["x"].shape for member in queue.get().tensordicts] == [(1,), (2,)]
    assert queue.get()[0]["names"].tolist() == [0, 1, 2]


def test_names_and_options(store):
    fill(store.queue("queue", maxsize=3), [1])
    store.put("data", {})
    assert store.queue("queue", exist_ok=True).qsize() == 1
    assert store.queue("queue", 3, exist_ok=True).qsize() == 1
    assert store.keys() == ["data", "queue"]
    for name, options, words in [
        ("queue", {}, "exist_ok"),
        ("queue", {"maxsize": 4, "exist_ok": True}, "maxsize=3, not 4"),
        ("queue", {"subscribers": 2, "exist_ok": True}, "subscribers"),
        ("data", {"exist_ok": True}, '"data"'),
        ("other", {"maxsize": 0}, "at least 1"),
        ("other", {"producers": -1}, "at least 1"),
        ("other", {"subscribers": 1.5}, "subscribers must be an integer"),
    ]:
        with pytest.raises(tensord.Error, match=words):
            store.queue(name, **options)
    with pytest.raises(TypeError):
        store["queue"].put(np.ones(3))
    with pytest.raises(ReadOnly):
        store.get("queue", readonly=True).put({})
    with pytest.raises(TypeError, match=r"store\[name\]"):
        pickle.dumps(store["queue"])


def test_items_count_as_used_until_the_queue_has_gone(store):
    queue = store.queue("queue")
    for _ in range(3):
        queue.put({"x": np.ones(MIB, np.uint8)})
    used_becomes(store, 3 * MIB)
    del store["queue"]
    assert queue.get()["x"].all()
    used_becomes(store, 2 * MIB)
    del queue
    used_becomes(store, 0)


def doubling(source, target):
    fill(target, (2 * number for number in numbers_in(source)))
    target.finish()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_passes_queues(store, method):
    source, target = store.queue(None), store.queue(None)
    fill(source, range(3))
    child = multiprocessing.get_context(method).Process(target=doubling, args=(source, target))
    child.start()
    source.finish()
    assert numbers_in(target) == [0, 2, 4]
    child.join()
    assert child.exitcode == 0


def test_a_child_s_exit_is_not_its_producing_parent_s(store):
    queue = store.queue("queue")
    fill(queue, [1])
    child = multiprocessing.get_context("fork").Process(target=queue.get)
    child.start()
    child.join()
    wait_until(lambda: len(store.stats()["clients"]) == 1)
    with pytest.raises(tensord.Timeout):
        queue.get(0.01)


@pytest.mark.plain_build
def test_waiting_uses_no_cpu(store, daemon):
    store.queue("queue")
    fill(store.queue("full", maxsize=1), [0])
    with (
        opened(store, "print(), queue.get()") as consumer,
        opened(store, "print(), queue.store['full'].put({})") as producer,
    ):
        await_blocked(consumer)
        await_blocked(producer)
        wait_until_idle([daemon, consumer, producer])


@pytest.mark.parametrize("end", ["close", "death"])
def test_the_end_of_the_connection_ends_every_wait(store, daemon, end):
    empty, full = store.queue(None), store.queue(None, maxsize=1)
    fill(full, [0])
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(list, empty), pool.submit(fill, full, [1])]
        wait_until(lambda: store.stats()["waiting"] == 2)
        if end == "close":
            store.close()
        else:
            daemon.kill()
            daemon.wait()
        assert [type(wait.exception(30)) for wait in waits] == [tensord.Disconnected] * 2


@pytest.mark.parametrize("subscribers", [None, 1, 2])
def test_an_item_that_cannot_be_mapped_stays_first(store, subscribers):
    queue = store.queue("queue", subscribers=subscribers)
    for number in range(3):
        queue.put({"x": np.array([number])})
    queue.finish()
    code = """
import resource
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
for _ in range(2):
    try:
        queue.get()
    except tensord.Error as error:
        print("no file descriptor" in str(error), queue.qsize(), end=" ")
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
print(*[item["x"][0] for item in queue])
"""
    with opened(store, code) as consumer:
        assert consumer.stdout.read().strip() == "True 3 True 3 0 1 2"
    assert [item["x"][0] for item in queue] == [0, 1, 2] if subscribers == 2 else not queue.qsize()
