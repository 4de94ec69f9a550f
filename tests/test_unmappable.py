"""What can be received only once is not lost if the receiver has no descriptor to map it with."""

from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

from support import output_of

FAILS_TWICE = """
import pickle, resource
store = tensord.connect(sys.argv[1])
{before}
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
for _ in range(2):
    try:
        (got := {receive})["x"]
    except tensord.Error as error:
        print("no file descriptor" in str(error))
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
{after}
"""


def test_a_handle_can_be_received_again_but_only_once(store):
    sent = bytes(ForkingPickler.dumps(store.tensordict({"x": np.arange(2)}, 2)))
    after = 'print(*got.retry()["x"], "received once already" in repr(got.retry()))'
    code = FAILS_TWICE.format(before="", receive=f"pickle.loads({sent!r})", after=after)
    assert output_of(code, store.socket).split() == ["True", "True", "0", "1", "True"]


@pytest.mark.parametrize("receive", ["buffer.sample(2)", "next(batches)"])
def test_rows_that_were_used_up_go_to_the_next_sample(store, receive):
    store.replay_buffer("replay", 8, sampler="oldest").extend({"x": np.arange(8)})
    before = "buffer = store['replay']; batches = buffer.batches(2)"
    after = f'print(*{receive}["x"], *{receive}["x"])'
    code = FAILS_TWICE.format(before=before, receive=receive, after=after)
    assert output_of(code, store.socket).split() == ["True", "True", "0", "1", "2", "3"]
    assert len(store["replay"]) == 4
