"""Reads a conversion's pages on a cluster, with Ray Data."""

import logging
import math
import pickle
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ray

from lorgnette.cluster import Cluster
from lorgnette.cluster.desk import Desk
from lorgnette.cluster.placement import portable
from lorgnette.cluster.session import connected, reserve
from lorgnette.cluster.worker import Brief, Worker
from lorgnette.core.errors import EngineError
from lorgnette.core.options import EngineArgs
from lorgnette.documents.batch import Task
from lorgnette.documents.job import Options
from lorgnette.documents.transcript import Transcript

log = logging.getLogger(__name__)

_BLOCKS = (
    4096  # Ray Data keeps books on each, so only a longer job has more than one page in a block
)


def spread(
    cluster: Cluster, tasks: list[Task], args: EngineArgs, options: Options, fingerprint: str
) -> Generator[tuple[Task, Transcript], None, None]:
    """Yields every page once, as it finishes."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            quiet = logging.getLogger(ray.data.__name__)
            stack.callback(quiet.setLevel, quiet.level)
            quiet.setLevel(logging.CRITICAL)
        stack.enter_context(connected(cluster.address))
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        actor = ray.remote(Desk).options(
            num_cpus=0, label_selector=here, max_restarts=-1, max_task_retries=-1
        )
        desk: Any = actor.remote()
        stack.callback(
            lambda: ray.is_initialized() and ray.kill(desk)
        )  # any call would start another Ray
        brief = Brief(args, portable(args), fingerprint, options.prompt, options.password)
        rows = _pipeline(cluster, tasks, brief, desk).iter_batches(
            batch_size=None, prefetch_batches=0
        )
        try:
            for batch in rows:
                for index, answer in (
                    each for row in batch["answers"] for each in pickle.loads(row)
                ):
                    if isinstance(answer, EngineError):
                        raise answer
                    yield tasks[index], answer
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise EngineError(
                f"Ray failed: {cause} Check that every node has this lorgnette, and rerun."
            ) from error


def _pipeline(cluster: Cluster, tasks: list[Task], brief: Brief, desk: Any) -> "ray.data.Dataset":
    plan = reserve(brief.args, cluster.replicas, len(tasks))
    log.info("Reading with %s.", plan)
    sources = {
        source: replace(source, path=source.path.absolute(), pages=()) for source in dict(tasks)
    }
    size = math.ceil(len(tasks) / max(_BLOCKS, plan.replicas))
    blocks = [
        {
            "pages": pickle.dumps(
                [(i, sources[s], n) for i, (s, n) in enumerate(tasks[start : start + size], start)]
            )
        }
        for start in range(0, len(tasks), size)
    ]
    dataset = ray.data.from_items(blocks, override_num_blocks=len(blocks))
    dataset.context.enable_progress_bars = False
    dataset.context.execution_no_progress_timeout_s = (
        -1
    )  # a block of a long job can take hours on a CPU
    # Enough calls to fill the engine's seats, with one to spare; but the first worker up must not take a short job.
    calls = min(
        math.ceil(brief.args.max_num_seqs / size) + 1, math.ceil(len(blocks) / plan.replicas)
    )
    pool = ray.data.ActorPoolStrategy(
        size=min(plan.replicas, len(blocks)),
        max_tasks_in_flight_per_actor=calls,
        max_concurrent_calls_per_actor=calls,
        enable_true_multi_threading=True,
    )
    return dataset.map_batches(
        Worker,
        compute=pool,
        fn_constructor_args=(brief, desk),
        num_cpus=plan.cores,
        num_gpus=plan.gpus,
    )
