"""Reads a conversion's pages on a cluster, with Ray Data."""

import logging
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import ray

from lorgnette.cluster import RayOptions
from lorgnette.cluster.driver import DriverActor, DriverHandle
from lorgnette.cluster.page_worker import NumberedResult, NumberedTask, PageWorker, WorkerConfig
from lorgnette.cluster.placement import with_absolute_paths
from lorgnette.cluster.session import connected, plan_on_cluster
from lorgnette.core.arithmetic import ceil_div
from lorgnette.core.device_default import for_device
from lorgnette.core.engine_args import EngineArgs
from lorgnette.core.errors import EngineError
from lorgnette.documents.options import ConvertOptions
from lorgnette.documents.pipeline import PageResult, PageResults, PageTask

log = logging.getLogger(__name__)

# Pages travel in groups, each a block of Ray Data's. It keeps books on every block, so only a job
# of more pages than this has several in a group.
_MOST_GROUPS = 4096


def read_on_ray(
    ray_options: RayOptions,
    tasks: list[PageTask],
    args: EngineArgs,
    options: ConvertOptions,
    fingerprint: str,
) -> PageResults:
    """Yields each page once, as it finishes."""
    if args.load_format == "dummy":  # The workers say so too, but their logs are not shown.
        log.warning("The model's weights are random, so its answers mean nothing.")
    config = WorkerConfig(args, with_absolute_paths(args), options, fingerprint)
    with _quiet_ray_data(), connected(ray_options.address), _driver_actor() as driver:
        dataset = _dataset(ray_options, tasks, config, driver)
        try:
            for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                for row in batch["results"]:
                    results: list[NumberedResult] = pickle.loads(row)
                    for position, outcome in results:
                        if isinstance(outcome, EngineError):
                            raise outcome
                        yield PageResult(tasks[position], outcome)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise EngineError(
                f"Ray failed: {cause} Check that every node has this lorgnette, and rerun."
            ) from error


@contextmanager
def _quiet_ray_data() -> Iterator[None]:
    """A caller who started Ray keeps the logging that they set up."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            logger = logging.getLogger(ray.data.__name__)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


@contextmanager
def _driver_actor() -> Iterator[DriverHandle]:
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    actor_class = ray.remote(DriverActor).options(
        num_cpus=0, label_selector=this_node, max_restarts=-1, max_task_retries=-1
    )
    driver: DriverHandle = actor_class.remote()
    try:
        yield driver
    finally:
        if ray.is_initialized():  # If Ray has been shut down, this call would start another.
            ray.kill(driver)


def _dataset(
    ray_options: RayOptions, tasks: list[PageTask], config: WorkerConfig, driver: DriverHandle
) -> "ray.data.Dataset":
    plan = plan_on_cluster(config.args, ray_options.replicas, most_replicas=len(tasks))
    log.info("Reading with %s.", plan)
    group_size = ceil_div(len(tasks), max(_MOST_GROUPS, plan.replicas))
    numbered = _for_workers(tasks)
    groups = [
        {"tasks": pickle.dumps(numbered[start : start + group_size])}
        for start in range(0, len(tasks), group_size)
    ]
    dataset = ray.data.from_items(groups, override_num_blocks=len(groups))
    dataset.context.enable_progress_bars = False
    # On a CPU, one group of a long job can take hours.
    dataset.context.execution_no_progress_timeout_s = -1

    # A worker gets enough calls to fill its batch, and one to spare. But it gets no more than its
    # share, or the first worker that is up would take the whole of a short job.
    batch_pages = for_device(config.args.max_num_seqs, gpu=plan.gpus > 0)
    calls_to_fill = ceil_div(batch_pages, group_size) + 1
    calls = min(calls_to_fill, ceil_div(len(groups), plan.replicas))
    pool = ray.data.ActorPoolStrategy(
        size=min(plan.replicas, len(groups)),
        max_tasks_in_flight_per_actor=calls,
        max_concurrent_calls_per_actor=calls,
        enable_true_multi_threading=True,
    )
    return dataset.map_batches(
        PageWorker,
        compute=pool,
        fn_constructor_args=(config, driver),
        num_cpus=plan.cores,
        num_gpus=plan.gpus,
    )


def _for_workers(tasks: list[PageTask]) -> list[NumberedTask]:
    """A worker has another working folder, and no use for a source's list of pages."""
    sent_sources = {
        source: replace(source, path=source.path.absolute(), pages=(), error=None)
        for source in {task.source for task in tasks}
    }
    return [
        NumberedTask(position, PageTask(sent_sources[task.source], task.number))
        for position, task in enumerate(tasks)
    ]
