"""A real `lorgnette serve` process on loopback, and the invariants that must hold when it is idle."""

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
_IDLE = (
    "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc",
    "lorgnette:images_in_use", "lorgnette:adapters_in_use", "lorgnette:http_requests_open",
)  # fmt: skip


def until(condition, seconds=DEADLINE, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still false after {seconds} s. {explain()}"
        time.sleep(0.02)
    return result


def alive(processes):
    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(running, processes))


def data_url(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(text, *images):
    """One user message. An image is a picture or a URL."""
    urls = [each if isinstance(each, str) else data_url(each) for each in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def make_adapters(model_folder, parent, count):
    """Each touches the tower, the connector and the decoder."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_folder)
    folders = [Path(parent, f"adapter-{index}") for index in range(count)]
    for seed, folder in enumerate(folders):
        make_adapter(model, folder, seed, strength=1.0, target_modules="all-linear")
    return folders


class Server:
    """Serves `model` as NAME. `http` and `openai` are clients that carry `key`."""

    def __init__(self, model, *flags, key=None, env=None):
        self.key = key
        self._folder = tempfile.TemporaryDirectory()
        self._log, self.scratch = Path(self._folder.name, "log"), Path(self._folder.name, "tmp")
        self.scratch.mkdir()
        flags = [
            "--port",
            0,
            "--served-model-name",
            NAME,
            *(["--api-key", key] if key else []),
            *flags,
        ]
        environment = (
            os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(self.scratch)} | (env or {})
        )
        with self._log.open("wb") as log:
            command = [sys.executable, "-m", "lorgnette", "serve", str(model), *map(str, flags)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def __enter__(self):
        try:
            until(
                lambda: (
                    " at " in self.log.partition("Serving ")[2] or self.process.poll() is not None
                )
            )
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = re.search(r"Serving .* at (\S+)", self.log)[1]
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
        family = self.children
        self.process.terminate()
        try:
            self.process.wait(DEADLINE)
            until(lambda: not alive(family))
        finally:
            self.process.kill()
            self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def address(self):
        return httpx.URL(self.url).host, httpx.URL(self.url).port

    @property
    def children(self):
        return (
            psutil.Process(self.process.pid).children(recursive=True)
            if self.process.poll() is None
            else []
        )

    @property
    def engine(self):
        return next(
            child for child in self.children if "lorgnette.process.engine_loop" in child.cmdline()
        )

    def metrics(self):
        """Values by sample name, summed over labels."""
        values = {}
        for family in text_string_to_metric_families(
            self.http.get("/metrics").raise_for_status().text
        ):
            for sample in family.samples:
                values[sample.name] = values.get(sample.name, 0) + sample.value
        return values

    def settle(self):
        """Waits until nothing is held and every request has ended once."""

        def held():
            values = self.metrics()
            unended = (
                values["lorgnette:requests_started_total"]
                - values["lorgnette:requests_ended_total"]
            )
            return {
                name: value
                for name, value in [*((n, values[n]) for n in _IDLE), ("unended", unended)]
                if value
            }

        until(lambda: not held(), explain=held)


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
