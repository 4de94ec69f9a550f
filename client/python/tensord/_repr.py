"""Shows a TensorDict as a tree, in tensordict's detailed form."""

from textwrap import indent

from tensord._arrays import TORCH
from tensord._devices import device_name
from tensord._native import Handle

_STEP = " " * 4


def _sizes(td: Handle, sizes: tuple[int, ...]) -> str:
    return f"torch.Size({list(sizes)})" if td._framework == TORCH else str(tuple(sizes))


def _leaf(td: Handle, key: str) -> str:
    try:
        shape, dtype, unbatched, _, device = td._describe(key)
    except RuntimeError:  # the members of a lazy stack differ in more than sizes
        return "Tensor(shape=varies)"
    kind = "UnbatchedTensor" if unbatched else "Tensor"
    prefix = "torch." if td._framework == TORCH else ""
    place = f"shape={_sizes(td, shape)}, device={device_name(device)}"
    return f"{kind}({place}, dtype={prefix}{dtype}, is_shared=True)"


def _fields(td: Handle, skipped: frozenset[str] = frozenset()) -> str:
    leaves = frozenset(td._keys(False, True))
    lines = [
        f"{key if key.isprintable() else repr(key)}: "
        + (_leaf(td, key) if key in leaves else describe(td[key]))
        for key in sorted(td._keys())
        if key not in skipped
    ]
    return "\n" + indent(",\n".join(lines), _STEP) if lines else ""


def describe(td: Handle) -> str:
    parts = [f"fields={{{_fields(td)}}}"]
    members = getattr(td, "tensordicts", None)
    if members is not None:
        common = frozenset(td._keys())
        own = [(at, _fields(member, common)) for at, member in enumerate(members)]
        exclusive = ",\n".join(f"{at} ->{fields}" for at, fields in own if fields)
        parts.append(f"exclusive_fields={{\n{indent(exclusive, _STEP)}}}")
    device = device_name(td._describe(None).device)
    parts += [f"batch_size={_sizes(td, td.batch_size)}", f"device={device}", "is_shared=True"]
    if members is not None:
        parts.append(f"stack_dim={td._describe(None).stack_dim}")
    return f"{type(td).__name__}(\n" + indent(",\n".join(parts), _STEP) + ")"
