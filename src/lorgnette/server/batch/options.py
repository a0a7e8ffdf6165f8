"""The options that a batch has beside those of the server and the engine."""

from dataclasses import dataclass

from lorgnette.core.errors import InputError
from lorgnette.core.option import Integer, Switch, Text, check_options, option


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    input_file: str = option("", Text("PATH"), "The requests: a file, a URL, or - for stdin.")
    output_file: str = option("", Text("PATH"), "The results: a file, a URL, or - for stdout.")
    output_tmp_dir: str | None = option(
        None, Text("DIR"), "Where a piped input or a URL's file waits. Default: TMPDIR."
    )
    max_inflight: int | None = option(
        None, Integer(1), "The most requests open at once. Default: twice --max-num-seqs."
    )
    enable_metrics: bool = option(False, Switch(), "Serve /metrics at --host and --port.")

    def __post_init__(self) -> None:
        check_options(self)
        if not self.input_file or not self.output_file:
            raise InputError(
                "Name both files, like: "
                "lorgnette run-batch -i requests.jsonl -o results.jsonl --model MODEL"
            )
