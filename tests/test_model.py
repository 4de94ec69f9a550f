"""Random chains of operations, applied to tensord and to tensordict alike.

Every TensorDict made so far is compared after each step, so a write that shows in the wrong ones
finds a difference in aliasing. For a longer run: MODEL_EXAMPLES=5000 pytest tests/test_model.py
"""

import os

import pytest
import tensordict
import torch
from hypothesis import note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import arbitrary
import tensord
from arbitrary import Call

KEYS = ["a", "b", "x", "p.q", "n", ("n", "c"), ("n", "x"), "wide", ("wide", "d"), ("m", "y"), "u"]
RANDOM = st.randoms(use_true_random=True)


def is_lazy(td):
    return isinstance(td, tensordict.LazyStackedTensorDict)


def is_unbatched(entry):
    return isinstance(entry, (tensord.UnbatchedTensor, tensordict.UnbatchedTensor))


def leaves(td):
    return [entry for entry in td.values(True, True) if not is_unbatched(entry)]


def make(rng, batch):
    return tensordict.TensorDict(
        {
            "a": arbitrary.values(rng, [*batch, 2]),
            "b": arbitrary.values(rng, batch, torch.int64),
            "n": {"c": arbitrary.values(rng, [*batch, 1], torch.uint8)},
            "wide": tensordict.TensorDict({"d": arbitrary.values(rng, [*batch, 2])}, [*batch, 2]),
        },
        batch,
    )


def assert_same(ours, real):
    assert is_unbatched(ours) == is_unbatched(real)
    assert ours.shape == real.shape
    if isinstance(real, torch.Tensor):
        assert ours.dtype == real.dtype
        assert ours.tolist() == tensord._unbatched.unwrap(real).tolist()
    elif is_lazy(real):
        for parts in zip(ours.unbind(real.stack_dim), real.tensordicts, strict=True):
            assert_same(*parts)
    else:
        assert set(ours.keys()) == set(real.keys())
        for key, entry in real.items():
            assert_same(ours[key], entry)


def by_torch(real, call):
    """torch on each leaf, which is the reference for indexing."""
    (index,) = call.arguments

    def apply(entry):
        if is_unbatched(entry):
            return entry
        padded = (*index, *[slice(None)] * (entry.ndim - real.ndim) * any(i is ... for i in index))
        if isinstance(entry, torch.Tensor):
            return entry[padded]
        entries = {key: apply(inner) for key, inner in entry.items()}
        return tensordict.TensorDict(entries, torch.empty(entry.shape)[padded].shape)

    return apply(real)


def attempt(function, *arguments):
    try:
        return function(*arguments), None
    except (KeyError, IndexError, ValueError, TypeError, RuntimeError) as error:
        return None, error.with_traceback(None)


def passes_a_leaf(real, key):
    return isinstance(key, tuple) and isinstance(real.get(key[0]), torch.Tensor)


class Model(RuleBasedStateMachine):
    def __init__(self, store, named):
        super().__init__()
        self.store, self.named, self.pairs = store, named, []

    def teardown(self):
        self.pairs.clear()

    def take_in(self, real):
        return self.store.put("model", real) if self.named else self.store.tensordict(real)

    def keep(self, ours, real):
        """Where nothing changes, tensordict may return `self`; tensord has a new key tree."""
        assert_same(ours, real)
        if ours.numel() <= 100 and ours.ndim <= 5:
            self.pairs = [*self.pairs[:1], *self.pairs[1:][-4:], (ours, real.clone(False))]

    def pick(self, rng):
        at = rng.randrange(len(self.pairs))
        ours, real = self.pairs[at]
        note(f"on {at}: {list(real.shape)} {[(k, list(v.shape)) for k, v in ours.items(True)]}")
        return ours, real, list(real.batch_size)

    def both(self, ours, real, call, reference=None):
        """The two results, or None if both have failed in the same way."""
        note(repr(call))
        expected, refusal = attempt(reference or call, real)
        result, error = attempt(call, ours)
        if refusal is None and error is None:
            return result, expected
        assert isinstance(error, tensord.Error), (error, refusal)
        assert isinstance(error, type(refusal)), (error, refusal)
        return None

    def derive(self, ours, real, call, reference=None):
        if results := self.both(ours, real, call, reference):
            self.keep(*results)

    def change(self, ours, real, call, reference=None):
        """tensordict may fail halfway, where tensord changes nothing; so it rehearses."""
        reference = reference or call
        return self.both(ours, real, call, lambda td: (reference(td.clone()), reference(td))[1])

    def writable(self, real):
        """The two refuse different writes to expanded tensors."""
        return not any(
            size > 1 and not stride
            for leaf in leaves(real)
            for size, stride in zip(leaf.shape, leaf.stride(), strict=True)
        )

    @initialize(rng=RANDOM)
    def start(self, rng):
        real = make(rng, arbitrary.sizes(rng, 1))
        if rng.random() < 0.5:
            real["u"] = tensordict.UnbatchedTensor(arbitrary.values(rng, [5]))
        self.pairs.append((self.take_in(real), real))

    @invariant()
    def all_agree(self):
        for ours, real in self.pairs:
            assert_same(ours, real)

    @rule(rng=RANDOM)
    def read_key(self, rng):
        ours, real, _ = self.pick(rng)
        key = rng.choice(KEYS)
        for flags in [(False, False), (True, False), (True, True)]:
            assert set(ours.keys(*flags)) == set(real.keys(*flags))
        assert (key in ours) == (key in set(real.keys(True)))
        if key in ours:
            assert_same(ours[key], real[key])
        elif not passes_a_leaf(real, key):
            assert self.both(ours, real, Call("get", key)) == (None, None)
            assert self.both(ours, real, Call("__getitem__", key)) is None

    @rule(rng=RANDOM)
    def edit_key(self, rng):
        ours, real, batch = self.pick(rng)
        key, other = rng.sample(KEYS, 2)
        if passes_a_leaf(real, key) or passes_a_leaf(real, other) or key[0] == other[0]:
            return
        value = arbitrary.values(rng, rng.choice([batch, [*batch, 2], [*batch, 2], [7]]))
        name = rng.choice(["set", "setdefault", "update", "del_", "pop", "rename_key_"])
        if name in ("set", "setdefault"):
            self.change(ours, real, Call(name, key, rng.choice([value, {"c": value}])))
        elif name == "update":
            self.change(ours, real, Call(name, {"x": value, "m": {"y": value.clone()}}))
        elif name == "rename_key_":
            if isinstance(other, str) or real.get(other[0], real).shape == real.shape:
                # Otherwise tensordict lets an entry in that does not fit the nested batch size.
                self.change(ours, real, Call(name, key, other, rng.random() < 0.3))
        else:
            self.change(ours, real, Call(name, key))

    @rule(rng=RANDOM)
    def regroup(self, rng):
        ours, real, _ = self.pick(rng)
        keys = [key for key in rng.sample(KEYS, 2) if not passes_a_leaf(real, key)]
        if len({key[0] for key in keys}) < len(keys):
            return  # given "n" and ("n", "c"), tensordict drops the rest of "n"
        calls = [Call("select", *keys), Call("exclude", *keys)]
        self.derive(ours, real, rng.choice([*calls, Call("flatten_keys"), Call("unflatten_keys")]))

    @rule(rng=RANDOM)
    def write_key(self, rng):
        ours, real, batch = self.pick(rng)
        key = rng.choice(KEYS)
        if not self.writable(real) or passes_a_leaf(real, key):
            return
        calls = [Call("fill_", key, rng.randrange(9)), Call("zero_")]
        if isinstance(entry := real.get(key), torch.Tensor) and not is_unbatched(entry):
            value = arbitrary.values(rng, entry.shape)
            calls += [Call("set_", key, value), Call("set", key, value, True)]
            calls += [Call("update_", {key: value})]
        if batch and not any(map(is_unbatched, real.values(True))):
            calls += [Call("masked_fill_", arbitrary.values(rng, batch, torch.bool), 3)]
        self.change(ours, real, rng.choice(calls))

    @rule(rng=RANDOM)
    def index(self, rng):
        ours, real, batch = self.pick(rng)
        call = Call("__getitem__", arbitrary.index(rng, batch))
        self.derive(ours, real, call, lambda td: by_torch(td, call))

    @rule(rng=RANDOM)
    def assign(self, rng):
        ours, real, batch = self.pick(rng)
        index = arbitrary.index(rng, batch)
        twice, error = attempt(arbitrary.picks_twice, index, batch)
        if twice or error or not self.writable(real):
            return
        rows = by_torch(real, Call("__getitem__", index))
        source = rows.exclude(*[k for k, v in rows.items(True) if is_unbatched(v)])
        source = source.apply(lambda x: arbitrary.values(rng, x.shape, x.dtype), filter_empty=False)
        if rng.random() < 0.3 and "new" not in source:
            source["new"] = arbitrary.values(rng, [*rows.shape, 2])
        full = source
        if source.ndim and source.numel() and all(source.shape) and rng.random() < 0.4:
            source = source[rng.choice([0, slice(1)])]
            full = source.expand(rows.shape)

        def reference(td):
            for key, value in full.items(True, True):
                if key not in td.keys(True):
                    td[key] = value.new_zeros([*batch, 2])
                tail = [slice(None)] * (td[key].ndim - td.ndim) * any(i is ... for i in index)
                td[key][(*index, *tail)] = value

        # Leaves that share memory would be written in no certain order.
        if len({leaf.untyped_storage().data_ptr() for leaf in leaves(real)}) == len(leaves(real)):
            given = rng.choice([source, self.store.tensordict(source)])
            self.change(ours, real, Call("__setitem__", index, given), reference)

    @rule(rng=RANDOM)
    def assign_a_wrong_batch_size(self, rng):
        ours, real, batch = self.pick(rng)
        if batch and all(batch):
            source = make(rng, [batch[0] + 1, *batch[1:]])
            assert self.change(ours, real, Call("__setitem__", slice(None), source)) is None

    @rule(rng=RANDOM)
    def reshape(self, rng):
        ours, real, batch = self.pick(rng)
        self.derive(ours, real, arbitrary.shape_call(rng, batch))

    @rule(rng=RANDOM)
    def split(self, rng):
        ours, real, batch = self.pick(rng)
        if results := self.both(ours, real, arbitrary.split_call(rng, batch)):
            for parts in list(zip(*results, strict=True))[-2:]:
                self.keep(*parts)

    @rule(rng=RANDOM)
    def copy(self, rng):
        ours, real, batch = self.pick(rng)
        if rng.random() < 0.3:  # the two may order the strides of an expanded leaf differently
            self.derive(ours, real, lambda td: td.clone().contiguous())
            return
        calls = [Call("clone", False), Call("contiguous")]
        if batch and all(batch):
            dim = rng.randrange(len(batch))
            calls += [Call("gather", dim, arbitrary.values(rng, batch, torch.int64) % batch[dim])]
        self.derive(ours, real, rng.choice(calls))

    @rule(rng=RANDOM)
    def auto_batch_size(self, rng):
        ours, real, _ = self.pick(rng)
        # tensordict can leave an empty entry with a batch size that does not fit its parent's.
        has_empty = any(isinstance(e, type(real)) and not leaves(e) for e in real.values(True))
        call = Call("auto_batch_size_", 1 if has_empty else rng.choice([None, 1, 2]))
        self.derive(ours.clone(False), real.clone(False), call)

    @rule(rng=RANDOM)
    def join(self, rng):
        ours, real, batch = self.pick(rng)
        join, dim = rng.choice([torch.stack, torch.cat]), arbitrary.dim(rng, len(batch))
        note(f"{join.__name__} on {dim}")
        self.derive(
            [ours, ours.clone()],
            [real, real.clone()],
            lambda parts: join(parts, dim),
            lambda parts: join(parts, dim).clone(),  # tensordict shares unbatched entries
        )

    @rule(rng=RANDOM)
    def write_through_a_lazy_stack(self, rng):
        ours, real, batch = self.pick(rng)
        if not all(batch):
            return
        dim = rng.randint(0, len(batch))
        ours = tensord.lazy_stack([ours, ours.clone()], dim)
        real = tensordict.lazy_stack([real, real.clone()], dim)
        assert_same(ours, real)
        call = Call("__getitem__", (*[slice(None)] * dim, rng.choice([0, 1, slice(1)])))
        for part in self.both(ours, real, call):
            part.zero_()
        assert_same(ours, real)


@pytest.mark.filterwarnings("ignore:Stacking UnbatchedTensors")
@pytest.mark.parametrize("named", [False, True])
def test_tensord_agrees_with_tensordict(torch_store, named):
    examples = int(os.environ.get("MODEL_EXAMPLES", 0))
    chosen = settings(
        max_examples=examples or 300, stateful_step_count=25, derandomize=not examples
    )
    run_state_machine_as_test(lambda: Model(torch_store, named), settings=chosen)
