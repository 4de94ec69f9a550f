"""Runs programs on the nodes, and reads what they print."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


def outputs_of(processes):
    """Read at one time, since a process whose pipe is full would hold up the others."""
    with ThreadPoolExecutor(len(processes)) as pool:
        return list(pool.map(lambda process: process.communicate()[0], processes))


def succeed(processes):
    outputs = outputs_of(processes)
    assert [process.returncode for process in processes] == [0] * len(processes), "\n".join(outputs)
    return outputs


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError(f"it ended without printing {text!r}:\n{''.join(lines)}")


def manual_examples(module):
    """The Python blocks of the manual's section on that module, as one script."""
    sections = re.split(r"^## ", (ROOT / "docs/cluster.md").read_text(), flags=re.M)
    (section,) = [text for text in sections if f"import {module}\n" in text]
    blocks = re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)
    return "\n".join([*blocks, "print('reached the end')"])
