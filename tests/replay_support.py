"""Helpers that the replay tests share."""

import multiprocessing
import textwrap

import numpy as np

from support import python

FORK = multiprocessing.get_context("fork")
OPEN = 'store = tensord.connect(sys.argv[1])\nbuffer = store["replay"]\n'


def opened(store, code, *arguments):
    """A process that runs `code` with the buffer."""
    return python(OPEN + textwrap.dedent(code), store.socket, *arguments)


def forked(stack, function, *arguments):
    """A child that runs the function, and is killed when the stack closes."""
    child = FORK.Process(target=function, args=arguments)
    child.start()
    stack.callback(child.join)
    stack.callback(child.kill)
    return child


def numbered(store, count, capacity=None, **options):
    """A buffer whose rows hold their own ids."""
    buffer = store.replay_buffer("replay", capacity or count, {"n": 0}, **options)
    buffer.extend({"n": np.arange(count)})
    return buffer


def assert_in_proportion(counts, weights):
    """A chi-square test, at about one false alarm in a hundred million."""
    expected = np.sum(counts) * np.divide(weights, np.sum(weights))
    freedom = len(counts) - 1
    spread = 2 / (9 * freedom)  # of the cube root, which is close to normal
    ratio = ((counts - expected) ** 2 / expected).sum() / freedom
    assert ratio ** (1 / 3) < 1 - spread + 5.6 * spread**0.5
