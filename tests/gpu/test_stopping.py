"""What an operator sees of data on a GPU."""

import json
import os

import numpy as np

import tensord
from support import PATIENCE, start_daemon
from tensord._ctl import main


def test_a_state_folder_does_not_excuse_data_on_a_gpu(folder, tmp_path, capsys):
    socket = os.path.join(folder, "kept")
    with start_daemon(socket, "--state-dir", tmp_path / "state") as daemon:
        try:
            with tensord.connect(socket) as store:
                host = store.put("host", {"x": np.zeros(4)})
                device = store.put("device", {"x": np.zeros(4)}, device="cuda")
                store["both"] = {"a": host, "b": device}
                assert main(["ls", "--json", "--socket", socket]) == 0
                listed = json.loads(capsys.readouterr().out)
                assert [entry["device"] for entry in listed] == ["mixed", "cuda:0", "cpu"]
                assert main(["show", "both", "--socket", socket]) == 0
                assert "cuda:0" in capsys.readouterr().out
                assert main(["stop", "--socket", socket]) == 4
                assert 'on a GPU: "both", "device";' in capsys.readouterr().err
                del store["both"]
                store.save("device", tmp_path / "device.tensord")
            assert main(["stop", "--socket", socket]) == 0
            assert daemon.wait(PATIENCE) == 0
        finally:
            daemon.kill()
