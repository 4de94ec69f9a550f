"""A client's life: it acts until it is killed, and obeys the conductor's signals."""

import faulthandler
import os
import signal
import threading
import traceback

# numpy loads these at their first use, and a fork during an import hangs the child.
import numpy.ma
import numpy.random  # noqa: F401

import tensord
from chaos.actions import ACTIONS, Client, check_held, wait_for_ever

FORK, DUMP = signal.SIGUSR1, signal.SIGUSR2


def run_and_exit(function, *arguments):
    """For the child of a fork, which must never return into its parent's code."""
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def start(world, seat, seed):
    signal.pthread_sigmask(signal.SIG_BLOCK, [FORK])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    faulthandler.enable()
    faulthandler.register(DUMP)
    _live(Client(world), seat, seed)


def _fork_on_demand(client, seed):
    """On a thread of its own, so that the fork comes in the middle of whatever the client does."""
    while signal.sigwait([FORK]):
        heir = int(client.ledger.heir[client.seat])
        seed = [*seed[-3:], heir, int(client.ledger.steps[heir])]
        if os.fork() == 0:
            client.devices = ("cpu",)  # CUDA does not survive a fork
            run_and_exit(_live, client, heir, seed)


def _live(client, seat, seed):
    ledger = client.ledger
    client.sit(seat, seed)
    is_acting = False

    def interrupt(*_):
        nonlocal is_acting
        ledger.interrupts[seat] += 1
        if is_acting:
            is_acting = False
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=_fork_on_demand, args=[client, seed], daemon=True).start()
    ledger.pid[seat] = os.getpid()
    while True:
        try:
            if ledger.is_waiting[seat]:
                wait_for_ever(client)
            is_acting = True
            client.pick(ACTIONS)(client)
            is_acting = False
        except KeyboardInterrupt:
            pass
        except tensord.Disconnected:
            assert ledger.is_doomed[seat], "disconnected from a daemon that is running"
            break
        ledger.steps[seat] += 1
    _outlive(client)
    ledger.has_survived[seat] = 1
    signal.pause()


def _outlive(client):
    """The daemon is dead. Requests must say so, and arrays must still read."""
    for request in (client.store.stats, client.queue.get, client.ring.sample):
        try:
            request()
        except tensord.Disconnected:
            continue
        raise AssertionError(f"{request} did not fail")
    for held in client.held:
        check_held(*held)
