"""`lorgnette run-batch`: OpenAI's batch files, with vLLM's flags."""

import argparse
import logging
from typing import Any

from lorgnette.cli import serve
from lorgnette.cli.flags import add_options
from lorgnette.core.errors import InputError
from lorgnette.core.flags import flag_of
from lorgnette.core.option import declared_options
from lorgnette.server.batch.options import BatchOptions
from lorgnette.server.settings import Settings
from lorgnette.system.notices import show_notices

log = logging.getLogger(__name__)

_BATCH_OPTIONS = declared_options(BatchOptions)
_SHORT_FLAGS = {"input_file": "-i", "output_file": "-o"}
# These concern connections, which only the metrics have. The key is left out, since it may come
# from the environment.
_CONNECTION_SETTINGS = (
    "host",
    "port",
    "uds",
    "ssl_keyfile",
    "ssl_certfile",
    "root_path",
    "allowed_origins",
    "allowed_hosts",
    "enable_request_id_headers",
)


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    """Call this after `serve.register`, whose flags this command has too."""
    own_flags = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    group = own_flags.add_argument_group("batch")

    def add_argument(*spellings: str, **settings: Any) -> argparse.Action:
        short = [flag for name, flag in _SHORT_FLAGS.items() if flag_of(name) in spellings]
        return group.add_argument(*short, *spellings, **settings)

    add_options(add_argument, _BATCH_OPTIONS, negatable=True)
    group.add_argument("--url", dest="host", help=argparse.SUPPRESS)  # vLLM's old name for --host

    summary = "Answer the requests in an OpenAI batch file."
    serve_parser = commands.choices["serve"]
    parser = commands.add_parser(
        "run-batch",
        help=summary,
        description=summary,
        usage="%(prog)s -i REQUESTS -o RESULTS --model MODEL [the flags of serve]",
        epilog=serve_parser.epilog,
        formatter_class=serve_parser.formatter_class,
        parents=[own_flags, serve_parser],
        add_help=False,  # It comes with the flags of `serve`.
        allow_abbrev=serve_parser.allow_abbrev,
    )
    parser.set_defaults(run=run)


def run(namespace: argparse.Namespace) -> int:
    show_notices()
    flags = dict(vars(namespace))
    options = BatchOptions(**{name: flags.pop(name) for name in _BATCH_OPTIONS if name in flags})
    if not flags.keys() & {"model", "model_tag", "config"}:
        raise InputError("Name the model, like: --model ibm-granite/granite-docling-258M")
    args, settings, ray_options = serve.read_options(argparse.Namespace(**flags))
    if ray_options.ray:
        raise InputError(
            "run-batch cannot use --ray. Split the file, or send it to `lorgnette serve --ray`."
        )
    if not options.enable_metrics:
        _name_unused(settings)
    # This import takes a while, which --help and a refusal should not wait for.
    from lorgnette.server.batch.run import run_batch

    return run_batch(options, args, settings)


def _name_unused(settings: Settings) -> None:
    declared = declared_options(Settings)
    for name in _CONNECTION_SETTINGS:
        if getattr(settings, name) != declared[name].default:
            log.warning("%s has no effect on a batch without --enable-metrics.", flag_of(name))
