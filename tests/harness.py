"""Real processes for the tests: pools of ranks that run many cases, and single commands as a user types them."""

import itertools
import json
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from safetensors.torch import load_file
from warm import Forked

ROOT = Path(__file__).resolve().parent.parent
TRAIN, LAUNCH = ROOT / "train_ddp.py", ROOT / "launch.py"
CASES = ROOT / "tests" / "cases"
# Each is above those that it imports.
FOLDERS = [
    "techniques",
    "joining",
    "objectives",
    "converting",
    "planning",
    "running",
    "run_files",
    "modeling",
    "optimizers",
    "tokenizing",
    "flags",
    "reading",
    "system",
]
SOURCES = [*ROOT.glob("*.py"), *(path for folder in FOLDERS for path in ROOT.glob(f"{folder}/*.py"))]
# Each of pytest's workers has its own, and so has a pytest that a test starts.
FIRST_PORT = 10_000 + 2_000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4)
FIRST_PORT += 8_000 * ("PYTEST_CURRENT_TEST" in os.environ)
PORTS = itertools.cycle(random.SystemRandom().sample(range(FIRST_PORT, FIRST_PORT + 2_000, 4), 500))


def copy_of_the_checkout(folder, *more):
    """What plain training needs, so without techniques/, and `more`."""
    folder.mkdir()
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in (*FOLDERS[1:], *more))]:
        (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
    return folder


def words(*parts):
    """Strings are split at spaces; paths and numbers stay whole."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def free_port():
    """With the three after it. The kernel hands out none of these, so they stay free until they are used."""
    for port in PORTS:
        with suppress(OSError), ExitStack() as stack:
            for number in range(port, port + 4):
                stack.enter_context(socket.create_server(("127.0.0.1", number)))
            return port


def torchrun(size, *parts):
    where = f"--nproc_per_node={size} --master-addr=127.0.0.1 --master-port={free_port()}"
    return [sys.executable, *words("-m torch.distributed.run", where, *parts)]


def python(*parts):
    return [sys.executable, *words(*parts)]


def wait_until(condition, seconds=90, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(0.02)
    return value


def alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def family(pid):
    """It and its descendants, parents first."""
    children = []
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                children += map(int, Path(f"/proc/{pid}/task/{task}/children").read_text().split())
    return [pid, *(member for child in children for member in family(child))]


class Process:
    def __init__(self, command, log, env=None, server=None, **options):
        self.log = log
        if server:
            self.popen = Forked(server, command, os.environ | (env or {}), log=log, **{"cwd": log.parent} | options)
            return
        with open(log, "w") as file:
            options = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL, "cwd": log.parent} | options
            self.popen = subprocess.Popen(command, env=os.environ | (env or {}), **options)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def errors(self):
        return [line for line in self.output.splitlines() if line.startswith("error:")]

    def workers(self):
        """Its ranks, in order."""
        found = {}
        for pid in family(self.popen.pid)[1:]:
            with suppress(OSError, IndexError):
                known = b"".join(b"\0" + Path(f"/proc/{pid}/{name}").read_bytes() for name in ("comm", "environ"))
                found.setdefault(int(known.split(b"\0RANK=")[1].split(b"\0")[0]), pid)
        return [found[rank] for rank in sorted(found)]

    def listening(self):
        """The addresses of its processes' TCP ports, as the kernel spells them."""
        sockets = set()
        for descriptor in (path for pid in family(self.popen.pid) for path in Path(f"/proc/{pid}/fd").iterdir()):
            with suppress(FileNotFoundError):
                sockets.add(os.readlink(descriptor))
        rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
        return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]

    def signal_all(self, number):
        for pid in family(self.popen.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def until(self, condition, seconds=90):
        wait_until(lambda: condition() or self.popen.poll() is not None, seconds, lambda: self.output)
        assert condition(), self.output

    def wait(self, seconds=120):
        wait_until(lambda: self.popen.poll() is not None, seconds, lambda: self.output)
        return self.popen.returncode

    def succeed(self, seconds=120):
        assert self.wait(seconds) == 0, self.output
        return self.output

    def kill(self):
        if self.popen.poll() is None:
            self.signal_all(signal.SIGKILL)
            self.popen.wait()


class Refused(Exception):
    """The run ended with the user's one error line."""


def named_pipe(path):
    os.mkfifo(path)
    return os.open(path, os.O_RDWR)  # for one direction, it would wait for the other end


class Pool:
    """torchrun takes seconds to start, so its ranks stay up between cases."""

    def __init__(self, size, folder, flags="--device cpu", server=None, env=None):
        self.size, self.folder, self.jobs, self.output = size, folder, 0, ""
        self.pipes = [named_pipe(folder / f"jobs-{rank}") for rank in range(size)]
        self.bell = named_pipe(folder / "bell")  # a rank rings it when it has a result
        command = torchrun(size, "--monitor-interval=1", ROOT / "tests" / "worker.py", folder, flags)
        self.process = Process(command, folder / "log", env, server)

    def call(self, function, *arguments, seconds=200):
        """Run function(ranks, *arguments) on every rank, and return the values by rank."""
        number, self.jobs = self.jobs, self.jobs + 1
        name = function.split(".") if isinstance(function, str) else [function.__module__, function.__name__]
        for pipe in self.pipes:
            os.write(pipe, f"{json.dumps([*name, arguments], default=str)}\n".encode())
        paths = [self.folder / f"result-{number}-{rank}" for rank in range(self.size)]

        def results():
            return [json.loads(path.read_text()) for path in paths if path.exists()]

        deadline = time.monotonic() + seconds
        try:
            while len(done := results()) < self.size and not any("error" in result for result in done):
                if select.select([self.bell], [], [], 0.5)[0]:
                    os.read(self.bell, 99)
                else:
                    assert self.process.popen.poll() is None, self.process.output
                    assert time.monotonic() < deadline, f"timed out\n{self.process.output}"
        except BaseException:
            self.process.kill()
            raise
        self.output = results()[0]["output"]
        for result in results():
            if "error" in result:
                with suppress(AssertionError):
                    wait_until(lambda: len(results()) == self.size, 1)
                if [other.get("error") for other in results()] != [result["error"] or "a bug"] * self.size:
                    self.process.kill()  # the other ranks may be waiting for this one
                raise Refused(result["error"]) if result["error"] else AssertionError(result["traceback"])
        return [result["value"] for result in results()]

    def train(self, out, *flags):
        self.call("worker.train", words(*flags, "--out", out))
        return out


class NcclPool(Pool):
    """Ranks that use NCCL even where they must share a GPU. See worker.pass_as_a_pc."""

    def __init__(self, size, folder, flags, server=None):
        super().__init__(size, folder, flags, server, {"HOMETRAIN_TEST_NCCL": "1"})


def metrics(out, key="loss"):
    with suppress(FileNotFoundError):
        lines = (out / "metrics.jsonl").read_text().split("\n")[:-1]
        return [row for row in map(json.loads, lines) if key in row]
    return []


def column(out, key):
    return [row[key] for row in metrics(out, key)]


def summary(out):
    return json.loads((out / "summary.json").read_text())


def weights(out):
    return {name: t for file in (out / "model").glob("*.safetensors") for name, t in load_file(file).items()}


def checkpoints(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*") if path.name[5:].isdigit())


def assert_identical(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    for key in ("loss", "grad_norm", "lr", "tokens"):
        assert column(a, key) == column(b, key)


def assert_follows(out, losses, norms):
    torch.testing.assert_close(column(out, "loss"), losses, rtol=2e-5, atol=0)
    torch.testing.assert_close(column(out, "grad_norm"), norms, rtol=2e-4, atol=0)


def assert_close_weights(a, b, atol=1e-4):
    """All but the bias of the attention keys. Softmax ignores it, so its true gradient is 0 and no loss depends
    on it, and Adam makes whole steps out of the rounding noise that it gets instead."""

    def meaningful(name, tensor):
        if name.endswith("c_attn.bias"):
            return tensor.view(3, -1)[::2]
        return tensor.view(4, 3, -1)[:, ::2] if name.endswith("query_key_value.bias") else tensor

    a, b = ({name: meaningful(name, tensor) for name, tensor in state.items()} for state in (a, b))
    assert a
    torch.testing.assert_close(a, b, rtol=0, atol=atol)


def assert_same_to_rounding(a, b):
    assert_close_weights(weights(a), weights(b))
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(column(a, key), column(b, key), rtol=1e-4, atol=0)
    assert column(a, "tokens") == column(b, "tokens")


def lined_up(rows, line_width):
    """The micro-batches that a CPU makes of these rows, for a model that needs padding or a mask."""
    from tokenizing import packing

    found = packing.micro_batches([len(wanted) for _, wanted in rows], len(rows), 0, False, line_width)
    return [[[rows[number] for number in line] for line in lines] for lines in found]


def as_generate_loads(run, device="cpu"):
    """A run's model, ready to answer, and its tokenizer."""
    from run_files import stored_run, trained_model

    loaded = trained_model.load(stored_run.find(run), device, False)["run"]
    return loaded.lm, loaded.tokenizer


def history_and_data(path):
    """What a privacy ledger has recorded."""
    from techniques import ledger

    found = ledger.load(path)
    return found["history"], found["data"]
