"""Starts Python processes by forking a server that has imported torch, which takes seconds.

Such a process is the caller's own child, with the pipes, folder, environment and signals that a
real start would give it. `subprocess` and `multiprocessing` do all the rest as usual. It takes
Linux, where a process can adopt an orphan. The `cold_start` fixture gives a test real starts.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import multiprocessing.util
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
import types
from pathlib import Path

ROOT = Path(__file__).parent.parent
PRELOADED = ("cli", "report.plot", "algos.ppo", "algos.sac", "algos.dreamer")
SPAWNED = "spawn_main"  # in the name or the command line of what `multiprocessing` has spawned
_SPAWN_FLAG = "--multiprocessing-fork"
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_READ_AT_START = ("PYTHON", "OMP_", "MKL_", "LC_", "LANG", "TORCH", "CUDA", "CXX")
_READ_LATER = {"PYTHONPATH", "TORCHINDUCTOR_CACHE_DIR"}
_real_spawn = multiprocessing.util.spawnv_passfds

server = None


def enable(connection=None):
    """From here on, `Popen` below and all that `multiprocessing` spawns start warm."""
    global server
    if sys.platform == "linux":
        server = Server(connection)
        multiprocessing.util.spawnv_passfds = _spawn


class Popen(subprocess.Popen):
    """For `[sys.executable, "-m", ...]` and `[sys.executable, "-c", ...]`."""

    def _execute_child(self, *given):
        command, _, preexec_fn, _, pass_fds, cwd, env = given[:7]
        pipes, (new_session, group) = given[10:16], given[-2:]
        env = dict(os.environ if env is None else env)
        if preexec_fn or not (server and server.can_start(env)):
            return super()._execute_child(*given)
        standard = {n: n if fd == -1 else fd for n, fd in enumerate(pipes[i] for i in (0, 3, 5))}
        files = standard | {fd: fd for fd in pass_fds}
        self.pid = server.start(command[1:], files, env, cwd, new_session, group)
        self._child_created = True
        return self._close_pipe_fds(*pipes)


def _spawn(path, command, passed):
    if _SPAWN_FLAG not in command or not (server and server.can_start(os.environ)):
        return _real_spawn(path, command, passed)
    files = {fd: fd for fd in (0, 1, 2, *passed)}
    return server.start(command[command.index("-c") :], files, dict(os.environ))


class Server:
    """The caller's end of a fork server, which it starts on first use unless it is given one."""

    def __init__(self, connection=None):
        self._connection, self._lock = connection, threading.Lock()
        self._owner, self._env = os.getpid(), dict(os.environ)

    def can_start(self, env):
        """Not with other values for what Python and torch have read as the server started."""
        names = {name for name in (*env, *self._env) if name.startswith(_READ_AT_START)}
        is_alike = all(env.get(name) == self._env.get(name) for name in names - _READ_LATER)
        return is_alike and os.getpid() == self._owner

    def start(self, arguments, files, env, cwd=None, new_session=False, group=-1):
        """Returns the id of `python ARGUMENTS`. `files` maps its descriptors to ours."""
        request = types.SimpleNamespace(
            arguments=[os.fspath(word) for word in arguments],
            descriptors=list(files),
            env=env,
            cwd=Path(cwd or "").absolute(),
            new_session=new_session,
            group=group,
            blocked=signal.pthread_sigmask(signal.SIG_BLOCK, []),
            ignored=[n for n in signal.Signals if signal.getsignal(n) == signal.SIG_IGN],
        )
        with self._lock:
            self._connection = self._connection or self._launch()
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            try:
                socket.send_fds(self._connection, [pickle.dumps(request)], list(files.values()))
                # The child sends its id once it is set up, and the server 0 once it is ours.
                return max(int(self._connection.recv(32)) for _ in range(2))
            finally:
                _prctl(_PR_SET_CHILD_SUBREAPER, 0)

    def _launch(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as w; w.main({theirs.fileno()})"],
                cwd=ROOT,
                env={name: value for name, value in self._env.items() if name != "PYTHONPATH"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        atexit.register(lambda: os.getpid() == self._owner and (process.kill(), process.wait()))
        ours.recv(32)  # it is ready
        return ours


def main(descriptor):
    """Serves until the caller has gone. Each child returns from here as its program ends."""
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(f"framework.{name}")
    importlib.import_module("framework").train  # noqa: B018
    gc.freeze()
    gc.enable()
    connection = socket.socket(fileno=descriptor)
    connection.send(b"0")
    request = _serve(connection)
    if _SPAWN_FLAG not in request.arguments:
        # Only an ancestor can adopt, so this child's ranks and actors need a server beneath it.
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            theirs.close()
            enable(ours)
        else:
            ours.close()
            for passed in request.descriptors[3:]:
                os.close(passed)
            request = _serve(theirs)
    if _SPAWN_FLAG in request.arguments:
        _prctl(_PR_SET_NAME, SPAWNED.encode())
    _run(request)


def _serve(connection):
    """Returns only in a child, with its request."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with open(os.devnull, "r+") as null:  # noqa: PTH123
        for descriptor in range(3):
            os.dup2(null.fileno(), descriptor)
    while True:
        message, files, _, _ = socket.recv_fds(connection, 2**20, 250)
        if not message:
            _vanish()
        if between := os.fork():
            os.waitpid(between, 0)
            connection.send(b"0")
            for descriptor in files:
                os.close(descriptor)
        elif os.fork():
            _vanish()  # which leaves the child to the caller
        else:
            request = pickle.loads(message)
            try:
                if request.new_session:
                    os.setsid()
                if request.group != -1:
                    os.setpgid(0, request.group)
            finally:
                connection.send(b"%d" % os.getpid())
                connection.close()
            _renumber(files, request.descriptors)
            return request


def _renumber(files, numbers):
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*files, *numbers) + 1) for fd in files]
    for descriptor in files:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _run(request):
    """Does what `python -m` or `python -c` would."""
    import numpy as np
    import torch

    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.env)
    option, program, *arguments = request.arguments
    added = filter(None, request.env.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:1] = [str(Path.cwd()) * (option == "-m"), *(str(Path(p).absolute()) for p in added)]
    sys.path_importer_cache.clear()
    sys.argv[:] = [option, *arguments]
    np.random.seed()  # or all children would draw the same numbers
    torch.seed()
    for number in request.ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked)
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, vars(sys.modules["__main__"]))


def _vanish():
    os.kill(os.getpid(), signal.SIGKILL)  # coverage would make even `os._exit` write a file


def _prctl(option, value):
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")
