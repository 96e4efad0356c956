"""Makes the tasks of a plain `srun` the ranks of a run."""

import os
import socket
from typing import NamedTuple

from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from framework.config.schema import FabricConfig
from framework.distributed.groups import LOOPBACK, rank_variables
from framework.errors import ConfigError, FrameworkError

_THIS_MACHINE = "127.0.0.1"
_PORTS = range(15_000, 31_000)  # below those that the system gives out
_STEPS_AT_ONCE = 16  # of one job, each with a port that the next job does not take


class Task(NamedTuple):
    """One of an srun's processes. They meet at `host` and `port`, where the first one listens."""

    rank: int
    local_rank: int
    node: int
    n_tasks: int
    host: str
    port: int

    def variables(self) -> dict[str, str]:
        """What torchrun would have set."""
        found = rank_variables(self.rank, self.local_rank, self.n_tasks)
        found |= {"GROUP_RANK": str(self.node)}
        return found | LOOPBACK if self.host == _THIS_MACHINE else found

    def open_store(self) -> TCPStore:
        is_first, listener = self.rank == 0, None
        try:
            if is_first and self.host == _THIS_MACHINE:  # torch would listen on every interface
                listener = socket.create_server((self.host, self.port)).detach()
            return TCPStore(self.host, self.port, self.n_tasks, is_first, master_listen_fd=listener)
        except (OSError, RuntimeError) as error:
            raise FrameworkError(
                f"The tasks of this srun could not meet at {self.host}:{self.port}. MASTER_ADDR "
                f"and MASTER_PORT choose another place. The cause: {str(error).splitlines()[0]}"
            ) from None


def own_task(config: FabricConfig) -> Task | None:
    """This process's place, if srun has started several and the config asks for several ranks."""
    n_tasks = _count_tasks()
    if n_tasks == 1 or (config.world_size == 1 and config.strategy != "ddp"):
        return None
    if config.world_size == 1:
        raise ConfigError(
            f"srun has started {n_tasks} tasks and fabric.strategy is ddp, but fabric.devices="
            f"{config.devices} gives one rank here. For one run, set fabric.devices to the tasks "
            "on each node, and fabric.num_nodes. For a run in each task, use fabric.strategy=auto."
        )
    nodes, each = config.num_nodes, config.ranks_per_node
    n_nodes = _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", default=nodes)
    rank = _number("SLURM_PROCID", default=0)
    local_rank = _number("SLURM_LOCALID", default=rank % each)
    # SLURM writes `4(x2)` for two nodes of four tasks, and `5,3` if they differ.
    is_uneven = "," in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if (n_tasks, n_nodes) != (config.world_size, nodes) or is_uneven or local_rank >= each:
        raise ConfigError(
            f"srun has started {n_tasks} tasks on {n_nodes} node(s), and fabric.devices and "
            f"fabric.num_nodes ask for {each} on each of {nodes}. Change those keys, or give srun "
            f"--nodes={nodes} --ntasks-per-node={each}."
        )
    node = _number("SLURM_NODEID", default=rank // each)
    return Task(rank, local_rank, node, n_tasks, _host(n_nodes), _port())


def _count_tasks() -> int:
    """A batch script and a shell also see their job's SLURM_NTASKS, but are one process."""
    if "SLURM_PROCID" not in os.environ or SLURMEnvironment.job_name() in ("bash", "interactive"):
        return 1
    is_in_batch_job = os.environ.get("ENVIRONMENT") == "BATCH"
    of_job = 1 if is_in_batch_job else _number("SLURM_NTASKS", default=1)
    return _number("SLURM_STEP_NUM_TASKS", default=of_job)


def _host(n_nodes: int) -> str:
    if named := os.environ.get("MASTER_ADDR"):
        return _THIS_MACHINE if named == "localhost" else named
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
    if n_nodes == 1 or not nodes:
        return _THIS_MACHINE
    return SLURMEnvironment.resolve_root_node_address(nodes)


def _port() -> int:
    job, step = _number("SLURM_JOB_ID", default=0), _number("SLURM_STEP_ID", default=0)
    return _number("MASTER_PORT", default=_PORTS[(job * _STEPS_AT_ONCE + step) % len(_PORTS)])


def _number(*names: str, default: int) -> int:
    """The value of the first of these variables that is set."""
    for name in filter(os.environ.get, names):
        if not (text := os.environ[name]).isdecimal():
            raise ConfigError(f"The variable {name} must be a whole number, not {text!r}.")
        return int(text)
    return default
