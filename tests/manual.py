"""Reads the manual, and the public names that its references must list."""

import ast
import dis
import inspect
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
PACKAGE = ROOT / "client/python/tensord"


def fenced(text):
    """Each code block, as the words after its opening fence and its contents."""
    return re.findall(r"^ *```(.*)\n((?s:.*?))^ *```$", text, re.M)


def blocks(text, kind):
    return [code for words, code in fenced(text) if words == kind]


def c_functions(header):
    """Each function's prototype on one line, by name."""
    found = re.findall(r"^(?!typedef)(\w[\w *]*?\b(tensord_\w+)\([^;{]*\));", header, re.M)
    return {name: " ".join(prototype.split()) for prototype, name in found}


def _plain(arguments):
    """Parameters as text, without annotations, `self` and those that are private."""
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = re.sub(r"^self(, /)?(, )?", "", ast.unparse(arguments))
    return re.sub(r", _\w+=[^,]+", "", text)


def _parsed(parameters):
    return _plain(ast.parse(f"def f{parameters}: ...").body[0].args)


def parameters_in_source(file, class_name, method):
    """For what cannot be imported or inspected."""
    for node in ast.parse((PACKAGE / file).read_text()).body:
        if getattr(node, "name", None) == class_name:
            return _plain(next(f for f in node.body if getattr(f, "name", None) == method).args)
    raise AssertionError(f"{file} has no {class_name}")


def parameters_of(member, is_method=False):
    """None for what is not a function."""
    if not inspect.isroutine(member) or not callable(member):
        return None
    if hasattr(member, "__objclass__"):
        return parameters_in_source("_native.pyi", member.__objclass__.__name__, member.__name__)
    parameters = list(inspect.signature(member).parameters.values())[is_method:]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return _parsed(re.sub(r"<object object at \w+>", "...", str(bare)))


def exports(module):
    names = module.__all__
    return {f"{module.__name__}.{name}": parameters_of(getattr(module, name)) for name in names}


def members(variable, cls, beyond=object):
    """Methods, properties and attributes, as `variable.name`, that `beyond` has not."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names |= set(inspect.get_annotations(base))
    if inspect.isfunction(cls.__init__):
        steps = dis.get_instructions(cls.__init__)
        names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {
        f"{variable}.{name}": parameters_of(inspect.getattr_static(cls, name, None), is_method=True)
        for name in names - set(dir(beyond))
        if not name.startswith("_")
    }


def python_reference():
    """What the first column of python.md lists, in the form of `exports` and `members`."""
    cells = re.findall(r"^\| (`.*?`) \|", (DOCS / "python.md").read_text(), re.M)
    found = re.findall(r"`(\w+(?:\.\w+)+)(\([^`]*\))?`", " ".join(cells))
    assert len(found) == len(dict(found)), "a name is listed twice"
    return {name: _parsed(parameters) if parameters else None for name, parameters in found}


def is_rays(name):
    return name.startswith(("tensord.ray.", "sharded."))
