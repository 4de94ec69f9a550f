"""The manual's examples that need a GPU run on the stand-in."""

import pytest
from test_builds import needs_toolkit, standin  # noqa: F401

from test_docs import each_page, run_script  # noqa: F401

SETTING = """
import numpy as np, tensord
data = {"image": np.zeros((60_000, 28, 28), np.uint8), "label": np.arange(60_000) % 10}
store = tensord.connect()
store.put("train", data, [60_000])
def model(images):
    assert images.__dlpack_device__() == (2, 0)
"""


@needs_toolkit
@pytest.mark.plain_build
@each_page("py")
def test_python_for_a_gpu_runs(code, standin, monkeypatch, request):  # noqa: F811
    monkeypatch.setenv("LD_LIBRARY_PATH", str(standin.parent))  # before the daemon starts
    # torch cannot use the stand-in, so leaves come as a numpy store gives them.
    imports = "import torch\n" * ("torch." in code)
    code = code.replace('arrays="torch"', 'arrays="numpy"')
    request.getfixturevalue("run_script")(SETTING + imports + code)
