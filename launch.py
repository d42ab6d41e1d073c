"""Find the GPUs, test their link, run torchrun, and end on the cause if it fails."""

import argparse
import gc
import logging
import os
import runpy
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import config
from config import Config
from errors import RESUME, UserError, first_line
from flags import checks, flag_file, run_flags
from flags.arguments import number
from planning import corpora
from system import console, launcher, network
from system.launcher import Mark
from system.shares import fixed_shares

HERE = Path(__file__).resolve().parent
PORT = 29500  # between PCs, where both must know it
LINK_SECONDS = 60
ELASTIC_TIMEOUT = 30  # the default --timeout where PCs come and go: a power cut is silence, too
LOOPBACK = "127.0.0.1"
PARENT = os.getppid()


def count_or_range(text: str) -> int | tuple[int, int]:
    least, colon, most = text.partition(":")
    return (config.COUNT(least), config.COUNT(most)) if colon else int(config.COUNT(text))


def add_flags(parser: config.Parser) -> config.Parser:
    add = parser.add_argument_group("launching").add_argument
    port = number(int, "a port from 1 to 65535", lambda x: 0 < x < 2**16)
    add("--nproc-per-node", type=config.COUNT, metavar="N", help="ranks on this PC (default: its GPUs, or 2 on CPUs)")
    add("--nnodes", type=count_or_range, default=1, metavar="N|MIN:MAX", help="how many PCs take part (default: 1)")
    add("--node-rank", type=config.WHOLE, metavar="R", help="this PC's number; PC 0 writes --out (default: 0)")
    add("--master-addr", default=os.environ.get("MASTER_ADDR"), metavar="A", help="PC 0's address (default: 127.0.0.1)")
    add(
        "--master-port",
        type=port,
        default=os.environ.get("MASTER_PORT"),
        metavar="PORT",
        help=f"where the ranks meet (default: a free one, or {PORT} with several PCs)",
    )
    add("--max-restarts", type=config.WHOLE, default=0, metavar="N", help="after a rank dies (default: 0)")
    parser.advanced |= {"nnodes", "node_rank", "master_addr", "master_port", "max_restarts"}
    return parser


def parse(argv: list[str]) -> tuple[argparse.Namespace, Config, list[str]]:
    argv = flag_file.expand(argv, add_flags(config.make_parser()))
    add_flags(config.make_parser()).parse_args(argv)  # for --help, and for mistakes in either kind of flag
    own, rest = add_flags(config.Parser(allow_abbrev=False)).parse_known_args(argv)
    checks.check_limits(vars(own))
    own.least, own.nnodes = own.nnodes if isinstance(own.nnodes, tuple) else (None, own.nnodes)
    if own.least:
        rest = ["--timeout", str(ELASTIC_TIMEOUT), *rest]
        check_range(own, config.parse(rest))
    if own.nnodes > 1 and (own.node_rank is None or (own.node_rank and not own.master_addr)):
        raise UserError("several PCs need --node-rank (0 on one, 1 on the next) and PC 0's address as --master-addr")
    own.node_rank, own.master_addr = own.node_rank or 0, (own.nnodes > 1 and own.master_addr) or LOOPBACK
    if own.node_rank >= own.nnodes:
        raise UserError(f"--node-rank counts from 0, so it must be below --nnodes {own.nnodes}")
    return own, config.parse(rest), rest


def check_range(own: argparse.Namespace, cfg: Config) -> None:
    from system.rendezvous import MOST

    named = own.master_addr if own.master_addr != "localhost" and any(map(str.isalpha, own.master_addr or "")) else ""
    # fmt: off
    for wrong, message in [
        (not own.least <= own.nnodes <= MOST or own.nnodes == 1, f"needs MIN at most MAX, and MAX from 2 to {MOST}"),
        (own.node_rank is None or not own.master_addr,
         "needs a --node-rank on every PC, and PC 0's address as --master-addr, on PC 0 too"),
        (named and network.resolved(named).startswith("127."),
         f"needs PC 0's IP address as --master-addr: here {named} is a loopback address, which no other PC reaches"),
        ((own.master_port or 0) + MOST > 2**16, f"uses {MOST} ports from --master-port upwards; lower it"),
        (own.max_restarts, "restarts by itself; drop --max-restarts"),
        (cfg.overwrite, "would delete the run whenever PC 0 came back; drop --overwrite, and choose another --out"),
        (cfg.dry_run or cfg.eval_only, "is for training; to plan or to score, give one number of PCs"),
        (fixed_shares(cfg.shares), "changes the number of ranks; give --shares auto or equal"),
        (cfg.technique == "federated" and cfg.early_stop, "changes which clients are measured; drop --early-stop"),
        (cfg.technique == "federated" and not cfg.max_steps,
         "needs --max-steps, since an epoch depends on the clients that are here"),
    ]:
        # fmt: on
        if wrong:
            raise UserError(f"--nnodes MIN:MAX {message}")


def count_ranks(cfg: Config, asked: int | None) -> tuple[int, int]:
    """The ranks to start, and the GPUs they have. torch applies CUDA_VISIBLE_DEVICES."""
    import torch

    from system import hardware

    gpus = hardware.count_cards(cfg.device)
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


def open_store(own: argparse.Namespace, port: int, seconds: float) -> Any:
    """Open the ranks' store, on only the address that leads to the other PCs."""
    if own.nnodes > 1:
        address = network.address_towards(own.master_addr)
        given = address and address == network.resolved(own.master_addr) and not address.startswith("127.")
        own.master_addr = address if given or launcher.elastic() else network.first_visited(port, seconds)
        if not own.master_addr:
            raise UserError(not_all_there(own, seconds))
    return network.store_on(own.master_addr, port)


def not_all_there(own: argparse.Namespace, timeout: float) -> str:
    return (
        f"not all {own.nnodes} PCs were there within {timeout:g} s (--timeout); "
        "start each with its own --node-rank, and check --master-addr and the firewalls"
    )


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
    """Run torchrun. Returns what it raised, and the signal that stopped the run, if any.

    It runs in a thread, where it leaves signals to us. It would kill the workers 30 s after one; we
    leave a file that they watch for, and they take as long as their save needs.
    """
    from torch.distributed import run

    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        again = number == signal.SIGINT and bool(received)
        received.append(number)
        (folder / Mark.STOP).touch()
        if again or not (folder / Mark.STARTED).exists():
            raise SystemExit(128 + number)  # the workers notice that we are gone

    def work() -> None:
        try:
            run.run(run.parse_args(arguments))
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_result(error)

    launcher.on_stop_signals(stop)
    outcome: Future[BaseException | None] = Future()
    logging.disable(logging.CRITICAL)
    threading.Thread(target=work, daemon=True).start()
    while not outcome.done():
        if launcher.elastic() and os.getppid() != PARENT:
            raise SystemExit(1)  # the elastic agent was killed
        time.sleep(0.1)
    return outcome.result(), received[0] if received else 0


def cause(error: BaseException, folder: Path, own: argparse.Namespace, timeout: float) -> str:
    said, failures = launcher.last_error(folder), getattr(error, "failures", {})
    killed = {rank: -failure.exitcode for rank, failure in failures.items() if failure.exitcode < 0}
    killed = {rank: number for rank, number in killed.items() if number != signal.SIGTERM}  # that was torchrun
    if said and not (killed and (folder / Mark.LOST).exists()):
        return said
    for rank, sent in killed.items():
        launcher.mark(Mark.CRASHED)
        if sent == signal.SIGKILL:
            return (
                f"rank {rank} was killed (SIGKILL), most likely because this PC ran out of memory (see dmesg); "
                f"close other programs, or lower --micro-batch-size or --nproc-per-node, and {RESUME}"
            )
        return f"rank {rank} crashed with {signal.Signals(sent).name}; {RESUME}"
    if failures:
        return f"rank {min(failures)} ended with status {failures[min(failures)].exitcode}; its own message is above"
    if own.nnodes > 1:
        return not_all_there(own, timeout)
    return f"torchrun could not start the ranks ({first_line(error)})"


def launch(argv: list[str]) -> int:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # we explain failures ourselves; read as torch is imported
    own, cfg, flags = parse(argv)
    if cfg.resume and cfg.low_bandwidth and own.nnodes == 1:  # each rank is a worker, so their number sets the result
        own.nproc_per_node = own.nproc_per_node or run_flags.recorded_ranks(cfg.folder)
    launcher.note_own_flags(argv)
    if own.nnodes == 1 and not launcher.elastic():  # else the ranks must meet first, so that every PC hears the cause
        corpora.check_early(cfg)
        if cfg.cards:
            return plan_here(flags)
    ranks, gpus = count_ranks(cfg, 1 if cfg.cards else own.nproc_per_node)
    if not gpus:
        # glibc's caches of small blocks keep the space between freed tensors from merging, and the heap grows.
        os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0")
    if 1 < ranks <= gpus and cfg.backend == "auto" and not launcher.elastic():  # the elastic agent tests it once
        from system import link

        variables, backend = link.find_working([sys.executable, link.__file__], ranks, min(LINK_SECONDS, cfg.timeout))
        os.environ.update(variables)
        if backend == "gloo":
            flags += ["--backend", "gloo"]
    if own.nnodes > 1 and not launcher.elastic():
        network.warn_if_public(own.master_addr)  # before a port opens; the ranks say it again, of any PC's address
    if own.least:
        return run_elastic(own, cfg, [f"--nproc-per-node={ranks}", *flags])
    port = claim_port(own)
    if own.nnodes > 1 and not launcher.elastic():
        console.say(f"PC {own.node_rank} of {own.nnodes}: waiting up to {cfg.timeout:g} s for the others")
    if own.node_rank:
        wait_for_pc_0(own.master_addr, port, cfg.timeout)
    store = None if own.node_rank else open_store(own, port, cfg.timeout)
    seconds = int(cfg.timeout) if own.nnodes > 1 else 60
    with nullcontext() if launcher.elastic() else launcher.new_folder():  # the elastic agent has made one
        folder = Path(os.environ[launcher.FOLDER])
        arguments = [
            *(f"--nproc-per-node={ranks}", f"--nnodes={own.nnodes}", f"--node-rank={own.node_rank}"),
            *(f"--master-addr={own.master_addr}", f"--master-port={port}", f"--max-restarts={own.max_restarts}"),
            *(f"--rdzv-conf=timeout={seconds}", f"--log-dir={folder}", str(HERE / "train_ddp.py"), *flags),
        ]
        error, stopped_by = run_torchrun(arguments, folder)
        del store
        if error:
            raise UserError(cause(error, folder, own, cfg.timeout))
    return 128 + stopped_by if stopped_by else 0


def plan_here(flags: list[str]) -> int:
    """Plan for --cards in this process, since a rank of its own would import torch a second time."""
    sys.argv = [str(HERE / "train_ddp.py"), *flags]
    runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


def run_elastic(own: argparse.Namespace, cfg: Config, flags: list[str]) -> int:
    import checkpoint
    from system.elastic_agent import ElasticAgent

    return ElasticAgent(
        pc=own.node_rank,
        least=own.least,
        most=own.nnodes,
        pc_0=network.resolved(own.master_addr),
        port=own.master_port or PORT,
        timeout=cfg.timeout,
        command=[sys.executable, str(HERE / "launch.py"), *flags],
        has_checkpoint=lambda: bool(checkpoint.listed(cfg.folder)),
        pools_cards=cfg.pools_cards,
    ).run()


def main() -> None:
    console.make_safe()
    gc.set_threshold(100_000)  # a quarter of torch's import is otherwise spent searching its objects for garbage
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
