"""Which replicas a run has, and how long they live."""

import itertools
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from contextvars import ContextVar
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec

import torch

from dllm_runner.engine.replicas.dispatch import Dispatcher, Pool
from dllm_runner.engine.replicas.launcher import Ranks, current_launch, serve
from dllm_runner.engine.replicas.ray_cluster import Actors, ClusterPlacement, survey
from dllm_runner.engine.replicas.replica import LocalEngine, ModelToLoad, code_digest, identity_of
from dllm_runner.engine.replicas.spawning import spawn
from dllm_runner.engine.runner import Runner
from dllm_runner.errors import UserError
from dllm_runner.models.checkpoint import Checkpoint
from dllm_runner.models.loading import Loader
from dllm_runner.models.placement import Placement, choose_placements
from dllm_runner.options import Options, names_with
from dllm_runner.options.declaring import Trait
from dllm_runner.wording import flag

Arguments = ParamSpec("Arguments")


class _Coordinator(ExitStack):
    """Holds the other replicas for one command, from the first run that needs them."""

    pool: Pool | None = None


_coordinator: ContextVar[_Coordinator] = ContextVar("coordinator")
_launches = itertools.count()  # Every rank makes the same calls, so this number names one call on them all.


def coordinated(command: Callable[Arguments, dict[str, Any]]) -> Callable[Arguments, dict[str, Any]]:
    """Decorates a command that may use several replicas. They live until the outermost such command returns.

    Under a launcher, only rank 0 runs the command. The other ranks serve it as replicas, and then return {}.
    """

    @wraps(command)
    def lead_or_serve(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> dict[str, Any]:
        if _coordinator.get(None):
            return command(*arguments, **keywords)
        launch = current_launch()
        prefix = f"dllm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_launches)}"
        if launch and launch.rank:
            serve(launch, prefix)
            return {}
        with _Coordinator() as coordinator:
            coordinator.callback(_coordinator.reset, _coordinator.set(coordinator))
            if launch:  # At once, so that the other ranks hear even of a run that is refused.
                coordinator.pool = coordinator.enter_context(Ranks(launch, prefix))
            return command(*arguments, **keywords)

    return lead_or_serve


def own_placements(options: Options) -> list[Placement]:
    """A placement for each replica that this process runs or starts. Under a launcher, that is only its own."""
    launch = current_launch()
    if options.ray:
        if launch:
            raise UserError(
                f"Ray starts the replicas itself. Run one process with {flag('ray')}, or leave {flag('ray')} out."
            )
        return [survey(options)]
    placements = choose_placements(options)
    return [placements[launch.local_rank % len(placements)]] if launch else placements


def count_replicas(placements: list[Placement]) -> int:
    """The number of replicas in the whole run, given this process's own placements."""
    if placements and isinstance(placements[0], ClusterPlacement):
        return placements[0].replicas
    return launch.size if (launch := current_launch()) else len(placements)


def open_runner(
    checkpoint: Checkpoint, options: Options, placements: list[Placement], loader: Loader, *, alone: bool = False
) -> Runner:
    """Loads the model on every replica. Unless it runs `alone`, call this within a `coordinated` command."""
    first = placements[0]
    load_own = partial(LocalEngine, checkpoint, first, partial(loader.load, checkpoint, first), options.batch_size)
    is_on_ray = isinstance(first, ClusterPlacement)
    if alone or (count_replicas(placements) == 1 and not is_on_ray):
        return load_own()

    shared = {name: value for name, value in options.given().items() if name in names_with(Trait.REPLICA)}
    if is_on_ray:  # An actor has another working directory.
        paths = {name: Path(shared[name]).expanduser() for name in names_with(Trait.PATH) if name in shared}
        shared |= {name: str(path.absolute()) for name, path in paths.items() if path.exists()}
    model = ModelToLoad(shared | {"dtype": first.dtype_name}, identity_of(checkpoint), code_digest(), loader.keep_base)
    coordinator = _coordinator.get()
    coordinator.pool = coordinator.pool or _start_pool(placements, coordinator)
    return Dispatcher(coordinator.pool, model, None if is_on_ray else load_own)


def _start_pool(placements: list[Placement], stack: ExitStack) -> Pool:
    if isinstance(placements[0], ClusterPlacement):
        return stack.enter_context(closing(Actors(placements[0])))
    threads = 0
    if on_cpu := sum(placement.devices[0].type == "cpu" for placement in placements):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        threads = max(torch.get_num_threads() // on_cpu, 1)
        torch.set_num_threads(threads)
    pool = stack.enter_context(closing(Pool()))
    for rank in range(1, len(placements)):
        pool.alive.append(spawn(rank, threads))
    return pool
