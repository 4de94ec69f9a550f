"""Only the owner gets in, unless the owner names a group."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

import tensord
from support import DAEMON, assert_clean_exit, output_of, python

STRANGER = 65534
OWNER, MEMBER, GROUP = 61001, 61002, 61100
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become another user")
BECOME_STRANGER = f"import socket, msgpack; os.setgid({STRANGER}); os.setuid({STRANGER})"


@as_root
def test_another_user_is_refused_by_the_mode_and_then_by_the_daemon(store, folder):
    os.chmod(folder, 0o755)
    code = f"""
        {BECOME_STRANGER}
        try:
            tensord.connect(sys.argv[1])
        except PermissionError as error:
            print(error)
    """
    assert "Permission denied" in output_of(code, store.socket)
    os.chmod(store.socket, 0o666)
    assert "different users" in output_of(code, store.socket)
    # A client that does not check for itself.
    code = f"""
        {BECOME_STRANGER}
        raw = socket.socket(socket.AF_UNIX)
        raw.connect(sys.argv[1])
        print(msgpack.unpackb(raw.recv(999)[4:])[:2], raw.recv(999))
    """
    assert output_of(code, store.socket) == "[0, 13] b''"


@as_root
def test_a_client_refuses_a_socket_that_another_user_planted(folder):
    os.chmod(folder, 0o777)
    code = f"""
        {BECOME_STRANGER}
        planted = socket.socket(socket.AF_UNIX)
        planted.bind(sys.argv[1]), planted.listen(), print("listening")
        print(planted.accept()[0].recv(99))
    """
    with python(code, f"{folder}/planted") as stranger:
        stranger.stdout.readline()
        with pytest.raises(PermissionError, match=f"different users, 0 and {STRANGER}"):
            tensord.connect(f"{folder}/planted")
        assert stranger.stdout.readline() == "b''\n"


@pytest.mark.parametrize("flaw", ["open", "link", pytest.param("foreign", marks=as_root)])
def test_a_client_refuses_a_folder_that_is_not_its_own(folder, flaw):
    own = Path(folder, f"tensord-{os.geteuid()}")
    if flaw == "link":
        own.symlink_to(folder)
    else:
        own.mkdir(0o700)
    if flaw == "open":
        own.chmod(0o777)
    if flaw == "foreign":
        os.chown(own, STRANGER, STRANGER)
    with pytest.raises(PermissionError, match="not a folder that only this user has"):
        tensord.connect()


def become(user):
    return f"import socket; os.setgroups([]), os.setgid({user}), os.setuid({user})"


def verdict_on(user, *socket):
    code = f"""
        {become(user)}
        try:
            print(tensord.connect(*sys.argv[1:]).put("x", {{"x": 7}})["x"])
        except PermissionError as error:
            print(error)
    """
    return output_of(code, *socket)


@as_root
def test_an_ordinary_users_daemon_admits_that_user_and_no_other(folder):
    os.chmod(folder, 0o1777)
    program, socket = shutil.copy(DAEMON, folder), Path(folder, "s")
    owner = ["setpriv", f"--reuid={OWNER}", f"--regid={GROUP}", "--clear-groups"]
    with subprocess.Popen([*owner, program, "--socket", socket], stderr=subprocess.PIPE) as daemon:
        try:
            assert b"listening" in daemon.stderr.readline()
            assert verdict_on(OWNER, socket) == "7"
            assert "Permission denied" in verdict_on(MEMBER, socket)
            socket.chmod(0o666)
            # Neither the owner's group nor root counts, though the client does not check.
            for user, group in ((MEMBER, MEMBER), (MEMBER, GROUP), (0, 0)):
                code = f"""
                    import socket, msgpack
                    os.setgroups([]), os.setgid({group}), os.setuid({user})
                    raw = socket.socket(socket.AF_UNIX)
                    raw.connect(sys.argv[1])
                    print(msgpack.unpackb(raw.recv(999)[4:])[:2], raw.recv(999))
                """
                assert output_of(code, socket) == "[0, 13] b''"
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


@as_root
def test_an_ordinary_user_refuses_what_another_planted_in_its_default_place(folder):
    os.chmod(folder, 0o1777)
    socket = Path(folder, f"tensord-{OWNER}/default.sock")
    code = f"""
        {become(STRANGER)}
        os.umask(0), os.mkdir(os.path.dirname(sys.argv[1]), 0o755)
        planted = socket.socket(socket.AF_UNIX)
        planted.bind(sys.argv[1]), planted.listen(), print("listening")
        print(planted.accept()[0].recv(99))
    """
    with python(code, socket) as stranger:
        assert stranger.stdout.readline() == "listening\n"
        assert "not a folder that only this user has" in verdict_on(OWNER)
        assert f"different users, {OWNER} and {STRANGER}" in verdict_on(OWNER, socket)
        assert stranger.stdout.readline() == "b''\n"


@pytest.fixture
def start_shared(folder):
    """Starts a daemon as OWNER, with a socket in a folder that root has given to OWNER."""
    os.chmod(folder, 0o755)
    program = shutil.copy(DAEMON, folder)  # the checkout may be closed to other users
    home = Path(folder, "home")
    home.mkdir()
    home.chmod(0o755)
    os.chown(home, OWNER, OWNER)

    def start(groups):
        command = [program, "--socket", home / "s", "--allow-group", str(GROUP)]
        user = {"user": OWNER, "group": OWNER, "extra_groups": groups, "umask": 0o077}
        daemon = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **user)
        daemon.socket = home / "s"
        return daemon

    return start


@pytest.fixture
def shared(start_shared):
    daemon = start_shared([GROUP])
    assert "listening" in daemon.stderr.readline()
    yield daemon
    assert_clean_exit(daemon)
    assert list(daemon.socket.parent.iterdir()) == []


def as_member(code, path, primary=MEMBER, groups=(GROUP,), cwd="."):
    """What `code` prints with `store` connected, or why it could not connect."""
    start = f"""
        os.chdir(sys.argv[2])
        os.setgroups({list(groups)}), os.setgid({primary}), os.setuid({MEMBER})
        try:
            store = tensord.connect(sys.argv[1])
        except PermissionError as error:
            print(error), sys.exit()
        """
    return output_of(start + code, path, cwd)


@as_root
@pytest.mark.parametrize(
    ("primary", "groups"),
    [(GROUP, []), (MEMBER, [GROUP]), (MEMBER, [*range(60000, 61000), GROUP])],
    ids=["primary", "supplementary", "one of many"],
)
def test_a_member_gets_in_and_so_do_its_forks(shared, primary, groups):
    file = shared.socket.stat()
    assert (stat.S_IMODE(file.st_mode), file.st_uid, file.st_gid) == (0o660, OWNER, GROUP)
    code = """
        td = store.put("x", {"x": np.arange(9)}, [9])
        if not os.fork():
            if not os.fork():
                store["gathered"] = td[[7, 1]]
                os._exit(0)
            os.wait(), os._exit(0)
        os.wait()
        print(store["gathered"]["x"])
    """
    assert as_member(code, shared.socket, primary, groups) == "[7 1]"


@as_root
def test_others_are_refused_by_the_mode_and_then_by_the_shared_daemon(shared):
    assert "Permission denied" in as_member("", shared.socket, groups=[GROUP + 1])
    shared.socket.chmod(0o666)
    for groups in ([], [GROUP + 1]):
        assert f"user {MEMBER} is neither" in as_member("", shared.socket, groups=groups)
    with pytest.raises(PermissionError, match="user 0 is neither"):
        tensord.connect(shared.socket)


@as_root
def test_a_daemon_outside_the_group_says_so_and_leaves_nothing(start_shared):
    daemon = start_shared([])
    assert f"group {GROUP}, of which the daemon must be a member" in daemon.communicate()[1]
    assert (daemon.returncode, list(daemon.socket.parent.iterdir())) == (1, [])


@as_root
@pytest.mark.parametrize(
    ("place", "mode", "owner", "verdict"),
    [
        (".", 0o755, MEMBER, "admitted"),
        (".", 0o1777, 0, "others can write to"),  # as if OWNER had made its folder in /tmp
        (".", 0o775, 0, "others can write to"),
        ("home", 0o755, STRANGER, f"belongs to user {STRANGER}"),
        ("home", 0o777, OWNER, "others can write to"),
        ("home", 0o1777, 0, "others can write to"),
        ("home", 0o711, 0, "admitted"),
    ],
)
def test_a_member_refuses_a_path_that_others_control(shared, folder, place, mode, owner, verdict):
    os.chown(Path(folder, place), owner, -1)
    os.chmod(Path(folder, place), mode)
    output = as_member("print('admitted')", shared.socket)
    os.chown(shared.socket.parent, OWNER, -1)
    assert verdict in output


@as_root
@pytest.mark.parametrize("owner", [0, MEMBER, OWNER, STRANGER])
@pytest.mark.parametrize("target", ["../home", "{folder}/home"])
def test_a_member_follows_only_links_that_it_or_root_made_in_public(shared, folder, owner, target):
    link = Path(folder, "public/link")
    link.parent.mkdir()
    link.parent.chmod(0o1777)
    link.symlink_to(target.format(folder=folder))
    os.lchown(link, owner, owner)
    output = as_member("print('in')", "link/s", cwd=link.parent)
    # With fs.protected_symlinks, the kernel refuses first.
    refused = "others can write to" in output or "Permission denied" in output
    assert (output == "in", refused) == (owner in (0, MEMBER), owner not in (0, MEMBER))
