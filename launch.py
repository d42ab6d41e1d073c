"""Find the GPUs, test their link, run torchrun, and end on the cause if it fails."""

import argparse
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import config
from config import Config
from errors import LOST_CONTACT, RESUME, UserError, first_line
from runtime import console, limits

HERE = Path(__file__).resolve().parent
PORT = 29500  # between PCs, where both must know it
LINK_SECONDS = 60
LOOPBACK = "127.0.0.1"


def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = parser.add_argument_group("launching").add_argument
    port = config.number(int, "a port from 1 to 65535", lambda x: 0 < x < 2**16)
    add("--nproc-per-node", type=config.COUNT, metavar="N", help="ranks on this PC (default: its GPUs, or 2 on CPUs)")
    add("--nnodes", type=config.COUNT, default=1, metavar="N", help="how many PCs take part (default: 1)")
    add("--node-rank", type=config.WHOLE, metavar="R", help="this PC's number; PC 0 writes --out (default: 0)")
    add("--master-addr", default=os.environ.get("MASTER_ADDR"), metavar="A", help="PC 0's address (default: 127.0.0.1)")
    add(
        "--master-port",
        type=port,
        default=os.environ.get("MASTER_PORT"),
        metavar="PORT",
        help=f"where the ranks meet (default: a free one, or {PORT} with several PCs)",
    )
    add("--max-restarts", type=config.WHOLE, default=0, metavar="N", help="after a worker dies (default: 0)")
    return parser


def parse(argv: list[str]) -> tuple[argparse.Namespace, Config, list[str]]:
    argv = config.hyphenate(argv)
    add_flags(config.make_parser()).parse_args(argv)  # for --help, and for mistakes in either kind of flag
    own, rest = add_flags(config.Parser(allow_abbrev=False)).parse_known_args(argv)
    limits.check(vars(own))
    if own.nnodes > 1 and (own.node_rank is None or (own.node_rank and not own.master_addr)):
        raise UserError("several PCs need --node-rank (0 on one, 1 on the next) and PC 0's address as --master-addr")
    own.node_rank, own.master_addr = own.node_rank or 0, (own.nnodes > 1 and own.master_addr) or LOOPBACK
    if own.node_rank >= own.nnodes:
        raise UserError(f"--node-rank counts from 0, so it must be below --nnodes {own.nnodes}")
    return own, config.parse(rest), rest


def count_ranks(cfg: Config, asked: int | None) -> tuple[int, int]:
    """The ranks to start, and the GPUs they have. torch applies CUDA_VISIBLE_DEVICES."""
    import torch

    from runtime import hardware

    gpus = torch.cuda.device_count() if cfg.device in ("auto", "cuda") and torch.cuda.is_available() else 0
    apple = cfg.device in ("auto", "mps") and torch.backends.mps.is_available()
    ranks = asked or gpus or (1 if apple else 2)
    for index in range(min(gpus, ranks)):
        hardware.refuse_unsupported_card(index)
    return ranks, gpus


def claim_port(own: argparse.Namespace) -> int:
    wanted = own.master_port or (PORT if own.nnodes > 1 else 0)
    if own.node_rank:
        return int(wanted)
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("" if own.nnodes > 1 else LOOPBACK, wanted))
        except OSError as error:
            raise UserError(f"cannot use port {wanted} ({error.strerror}); choose another with --master-port") from None
        return int(probe.getsockname()[1])


def store_on_loopback(port: int) -> Any:
    """torchrun's own would listen on every interface. It takes this one instead, which has its port."""
    from torch.distributed import TCPStore

    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise UserError(f"cannot use port {port} ({error.strerror}); choose another with --master-port") from None
    return TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def wait_for_pc_0(address: str, port: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            return socket.create_connection((address, port), min(left, 5)).close()
        except socket.gaierror:
            raise UserError(f"--master-addr {address} does not resolve; give PC 0's IP address") from None
        except OSError:
            time.sleep(0.2)
    raise UserError(
        f"PC 0 did not answer at {address}:{port} within {seconds:g} s (--timeout); "
        "start it there with --node-rank 0, and check the address and its firewall"
    )


def run_torchrun(arguments: list[str], folder: Path) -> tuple[BaseException | None, int]:
    """What torchrun raised, and the signal that stopped the run, if any.

    It runs in a thread, where it leaves signals to us. It would kill the workers 30 s after one; we
    leave a file that they watch for, and they take as long as their save needs.
    """
    from torch.distributed import run

    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        again = number == signal.SIGINT and bool(received)
        received.append(number)
        (folder / "stop").touch()
        if again or not (folder / "started").exists():
            raise SystemExit(128 + number)  # the workers notice that we are gone

    def work() -> None:
        try:
            run.run(run.parse_args(arguments))
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_result(error)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
            signal.signal(number, stop)
    outcome: Future[BaseException | None] = Future()
    logging.disable(logging.CRITICAL)
    threading.Thread(target=work, daemon=True).start()
    while not outcome.done():
        time.sleep(0.1)
    return outcome.result(), received[0] if received else 0


def cause(error: BaseException, folder: Path, own: argparse.Namespace, timeout: float) -> str:
    said = ""
    with suppress(OSError, IndexError):
        said = (folder / "errors").read_text(encoding="utf-8").splitlines()[-1].removeprefix("error: ")
    failures = getattr(error, "failures", {})
    killed = {rank: -failure.exitcode for rank, failure in failures.items() if failure.exitcode < 0}
    killed = {rank: number for rank, number in killed.items() if number != signal.SIGTERM}  # that was torchrun
    if said and not (killed and said.startswith(LOST_CONTACT)):
        return said
    for rank, number in killed.items():
        if number == signal.SIGKILL:
            return (
                f"rank {rank} was killed (SIGKILL), most likely because this PC ran out of memory (see dmesg); "
                f"close other programs, or lower --micro-batch-size or --nproc-per-node, and {RESUME}"
            )
        return f"rank {rank} crashed with {signal.Signals(number).name}; {RESUME}"
    if failures:
        return f"rank {min(failures)} ended with status {failures[min(failures)].exitcode}; its own message is above"
    if own.nnodes > 1:
        return (
            f"not all {own.nnodes} PCs were there within {timeout:g} s (--timeout); "
            "start each with its own --node-rank, and check --master-addr and the firewalls"
        )
    return f"torchrun could not start the workers ({first_line(error)})"


def launch(argv: list[str]) -> int:
    own, cfg, flags = parse(argv)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # we explain failures ourselves
    ranks, gpus = count_ranks(cfg, 1 if cfg.cards else own.nproc_per_node)
    if not gpus:
        # glibc's caches of small blocks keep the space between freed tensors from merging, and the heap grows.
        os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0")
    if 1 < ranks <= gpus and cfg.backend == "auto":
        from runtime import link

        variables, backend = link.find_working([sys.executable, link.__file__], ranks, min(LINK_SECONDS, cfg.timeout))
        os.environ.update(variables)
        if backend == "gloo":
            flags += ["--backend", "gloo"]
    port = claim_port(own)
    store = store_on_loopback(port) if own.nnodes == 1 else None
    if own.nnodes > 1:
        console.say(f"PC {own.node_rank} of {own.nnodes}: waiting up to {cfg.timeout:g} s for the others")
    if own.node_rank:
        wait_for_pc_0(own.master_addr, port, cfg.timeout)
    patience = int(cfg.timeout) if own.nnodes > 1 else 60
    with tempfile.TemporaryDirectory(prefix="hometrain-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        arguments = [
            *(f"--nproc-per-node={ranks}", f"--nnodes={own.nnodes}", f"--node-rank={own.node_rank}"),
            *(f"--master-addr={own.master_addr}", f"--master-port={port}", f"--max-restarts={own.max_restarts}"),
            *(f"--rdzv-conf=timeout={patience}", f"--log-dir={folder}", str(HERE / "train_ddp.py"), *flags),
        ]
        os.environ["HOMETRAIN_LAUNCHER"] = name
        error, stopped_by = run_torchrun(arguments, folder)
        del os.environ["HOMETRAIN_LAUNCHER"], store
        if error:
            raise UserError(cause(error, folder, own, cfg.timeout))
    return 128 + stopped_by if stopped_by else 0


def main() -> None:
    console.make_safe()
    try:
        status = launch(sys.argv[1:])
    except UserError as error:
        console.show_error(str(error))
        status = 1
    except KeyboardInterrupt:
        status = 130
    except SystemExit as exit:
        status = int(exit.code or 0)
    sys.stdout.flush()
    os._exit(status)  # torchrun's thread may still be waiting for a PC


if __name__ == "__main__":
    main()
