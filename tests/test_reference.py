"""python.md and c.md list every public name as it is, and nothing else."""

import re

import tensord
import tensord.distributed
from manual import (
    DOCS,
    c_functions,
    exports,
    is_rays,
    members,
    parameters_in_source,
    parameters_of,
    python_reference,
)
from support import ROOT

VARIABLES = {
    "store": tensord.Store,
    "td": tensord.TensorDict,
    "leaf": tensord.Leaf,
    "loader": tensord.Loader,
    "queue": tensord.Queue,
    "buffer": tensord.ReplayBuffer,
    "writer": tensord.Writer,
    "shards": tensord.distributed.Shards,
    "sharded_loader": tensord.distributed.ShardedLoader,
}

C_PAGE = (DOCS / "c.md").read_text()
HEADERS = [ROOT / "client/c/tensord.h", ROOT / "tensor/tensord_types.h"]
C_CODE = re.sub(r"//.*", "", "".join(header.read_text() for header in HEADERS))


def test_the_python_reference_is_the_package():
    """tests/cluster has Ray, and checks its part."""
    public = exports(tensord) | exports(tensord.distributed)
    for variable, cls in VARIABLES.items():
        public |= members(variable, cls)
    public |= members("lazy", tensord.LazyStackedTensorDict, beyond=tensord.TensorDict)
    # The classes that users make themselves.
    public["tensord.UnbatchedTensor"] = parameters_of(tensord.UnbatchedTensor.__new__, True)
    for module in ("torchrl", "sb3"):
        parameters = parameters_in_source(f"{module}.py", "ReplayBuffer", "__init__")
        public[f"tensord.{module}.ReplayBuffer"] = parameters
    assert {name: each for name, each in python_reference().items() if not is_rays(name)} == public


def test_the_c_reference_has_each_prototype():
    listed = re.findall(r"^\| `([^`]*tensord_\w+\([^`]*\))` \|", C_PAGE, re.M)
    declared = [each.removeprefix("tensord_status ") for each in c_functions(C_CODE).values()]
    assert sorted(listed) == sorted(declared)


def test_the_c_reference_has_each_name():
    name = r"\b(?:tensord|TENSORD)_\w*[^\W_]\b"  # one that ends in _ is private
    public = set(re.findall(name, C_CODE)) | {
        f"TENSORD_{dtype}" for dtype in re.findall(r'X\((\w+), "', C_CODE)
    }
    public -= {*re.findall(r"#(?:undef|ifndef) (\w+)", C_CODE), "tensord_types"}
    tables = C_PAGE[C_PAGE.index("## Functions") :]
    assert set(re.findall(name, tables)) == public


def test_the_c_reference_has_each_field():
    structs = re.findall(r"typedef struct (\w+) \{(.*?)\} \1;", C_CODE, re.S)
    declared = {
        name: re.findall(r"(\w+)(?:\[\w+\]|\)\([^;]*)?[,;]", body)
        for name, body in structs
        if not name.endswith("_stats")  # statistics.md and replay.md have those
    }
    rows = re.findall(r"^\| `(tensord_\w+)` \| ((?:`[a-z_]+`(?:, )?)+) \|", C_PAGE, re.M)
    assert declared
    assert {name: re.findall(r"\w+", fields) for name, fields in rows} == declared
