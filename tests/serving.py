"""A real `lorgnette serve` process on loopback, and what must hold when it is idle."""

import base64
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import transformers
from prometheus_client.parser import text_string_to_metric_families

from adapters import make_adapter

DEADLINE = 180  # seconds, against a hang
NAME = "tiny"
_ZERO_WHEN_IDLE = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "lorgnette:images_in_use",
    "lorgnette:adapters_in_use",
    "lorgnette:http_requests_open",
)
_ADDRESS_IN_LOG = re.compile(r"Serving .* at (\S+)")


def until(condition, seconds=DEADLINE, explain=lambda: ""):
    """Waits for `condition` to return something true, and returns that."""
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"Still false after {seconds} s. {explain()}"
        time.sleep(0.02)


def alive(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def data_url(image, format="PNG"):
    file = io.BytesIO()
    image.save(file, format)
    return f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(text, *images):
    """One user message. An image is a picture or a URL."""
    urls = [image if isinstance(image, str) else data_url(image) for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def make_adapters(model_folder, parent, count):
    """Each touches the tower, the connector and the decoder."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_folder)
    folders = [Path(parent, f"adapter-{index}") for index in range(count)]
    for seed, folder in enumerate(folders):
        make_adapter(model, folder, seed, strength=1.0, target_modules="all-linear")
    return folders


def limit_flags(**limits):
    return [f"--limits.{name}={value}" for name, value in limits.items()]


class Server:
    """Serves `model` as NAME. `http` and `openai` are clients that carry `key`.

    `hooks` names a folder of tests/server/hooks, whose program runs first in each process.
    `scratch` is the server's TMPDIR.
    """

    def __init__(self, model, *flags, key=None, env=None, hooks=None):
        self.key = key
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self.scratch = Path(self._folder.name, "tmp")
        self.scratch.mkdir()

        command = [sys.executable, "-m", "lorgnette", "serve", str(model)]
        command += ["--port", "0", "--served-model-name", NAME]
        if key:
            command += ["--api-key", key]
        command += map(str, flags)

        environment = os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(self.scratch)}
        environment |= env or {}
        if hooks:
            # The caller's own path stays, since it may select other versions of the libraries.
            paths = [str(Path(__file__).parent / "server" / "hooks" / hooks)]
            if environment.get("PYTHONPATH"):
                paths.append(environment["PYTHONPATH"])
            environment["PYTHONPATH"] = os.pathsep.join(paths)

        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def __enter__(self):
        try:
            until(lambda: _ADDRESS_IN_LOG.search(self.log) or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = _ADDRESS_IN_LOG.search(self.log)[1]
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=DEADLINE, trust_env=False
        )
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0
        )
        return self

    def __exit__(self, *_):
        self.http.close()
        self.openai.close()
        children = self.children
        self.process.terminate()
        try:
            self.process.wait(DEADLINE)
            until(lambda: not alive(children))
        finally:
            self.process.kill()
            self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def address(self):
        url = httpx.URL(self.url)
        return url.host, url.port

    @property
    def children(self):
        if self.process.poll() is not None:
            return []
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def processes(self):
        return [psutil.Process(self.process.pid), *self.children]

    @property
    def engine(self):
        return next(
            each for each in self.children if "lorgnette.process.engine_loop" in each.cmdline()
        )

    def metrics(self):
        """Values by sample name, summed over labels."""
        page = self.http.get("/metrics").raise_for_status().text
        values = {}
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                values[sample.name] = values.get(sample.name, 0) + sample.value
        return values

    def settle(self):
        """Waits until nothing is held and every request has ended once."""
        until(lambda: not self._held(), explain=self._held)

    def _held(self):
        values = self.metrics()
        counts = {name: values[name] for name in _ZERO_WHEN_IDLE}
        started = values["lorgnette:requests_started_total"]
        counts["unended"] = started - values["lorgnette:requests_ended_total"]
        return {name: count for name, count in counts.items() if count}


def head(path, *fields, method="POST"):
    """The start of a request, for clients that do what httpx will not."""
    lines = [f"{method} {path} HTTP/1.1", "Host: test", "Content-Type: application/json", *fields]
    return "".join(f"{line}\r\n" for line in [*lines, ""]).encode()


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()
