"""The released commands, their flags and their exit statuses. test_server.py runs `serve`."""

import os
import shlex
import signal
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import lorgnette

pytestmark = pytest.mark.usefixtures("job")

DEADLINE = 180  # seconds, against a hang

# Each is tried with a model that does not exist. That error comes only once the flag is accepted.
SERVE_FLAGS = """
    --async-scheduling
    --attention-backend FLASH_ATTN
    --block-size 16
    --chat-template {{messages}}
    --compilation-config '{"mode": 3}' -cc.mode=3
    --cpu-offload-gb 1.5
    --data-parallel-size 1 -dp 1
    --default-mm-loras.image adapter
    --disable-custom-all-reduce
    --disable-log-requests
    --disable-log-stats
    --distributed-executor-backend mp
    --download-dir cache
    --enable-chunked-prefill --no-enable-chunked-prefill
    --enable-log-requests
    --enable-lora
    --enable-lora-embedding-modules
    --enable-tower-connector-lora
    --fully-sharded-loras
    --gpu-memory-utilization 0.5
    --hf-token --hf-token secret
    --kv-cache-dtype auto
    --load-format dummy
    --logprobs-mode raw_logprobs
    --lora-dtype bfloat16
    --max_model_len=8k --max-model-len 8K --max-model-len auto
    --mm-encoder-tp-mode data
    --mm-processor-cache-type shm
    --no-enable-auto-tool-choice
    --no-enable-mm-embeds
    --no-enable-prompt-embeds
    --no-skip-tokenizer-init
    --no-speculation
    --no-trust-request-chat-template
    --optimization-level 2 -O3 -O 2
    --pipeline-parallel-size 2 -pp 2
    --quantization None -q None
    --revision main
    --runner generate
    --scheduling-policy fcfs
    --skip-mm-profiling
    --swap-space 4
    --tensor-parallel-size 2 -tp 2
    --tokenizer other --tokenizer-revision main
    --tokenizer-mode auto
    --trust-remote-code
    --trust-request-mm-kwargs
    --use-tqdm-on-load
    -sc.num_speculative_tokens 3
"""
CONVERT_FLAGS = """
    --device cpu
    --dtype auto --dtype float32 --dtype bfloat16 --dtype float16
    --gpu-memory-utilization 0.5
    --max-num-seqs 3
    --no-speculation
    --pipeline-parallel-size 2 -pp 2
    --ray
    --ray auto --replicas 2
    --revision main
    --tensor-parallel-size 2 -tp 2
"""


def lines(table):
    return [line.strip() for line in table.strip().splitlines()]


def test_the_script_is_installed_and_tells_its_version(command):
    (script,) = entry_points(group="console_scripts", name="lorgnette")
    assert callable(script.load())
    assert command("--version")[:2] == (0, f"lorgnette {lorgnette.__version__}\n")


@pytest.mark.parametrize("flags", lines(CONVERT_FLAGS))
def test_convert_takes_its_engine_flags(command, flags):
    result = command("convert", "in", "--model", "./missing", *shlex.split(flags))
    assert result.status == 2
    assert "./missing is not a folder" in result.stderr


@pytest.mark.parametrize("flags", lines(SERVE_FLAGS))
def test_serve_takes_vllms_flags(command, flags):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        result = command("serve", "./missing", "--port", 0, *shlex.split(flags))
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert result.status == 2
    assert "./missing is not a folder" in result.stderr


def test_convert_shapes_its_files(command, model):
    flags = "--pages 1 --password unused --headers --page-markers --pictures --output out"
    assert command("convert", "in/guide.pdf", "--model", model, *flags.split()).status == 0
    markdown = Path("out/guide.md").read_text()
    assert markdown.startswith("<!-- page 1 -->\n")
    assert "<!-- page 2 -->" not in markdown


def test_convert_prints_without_a_folder_and_ends_with_1_for_a_doubtful_page(command, model):
    result = command("convert", "in/form.pdf", "--model", model, "--prompt", "Read.")
    assert result.status == 1
    assert "<!-- lorgnette: page 1: " in result.stdout


def test_convert_takes_an_adapter(command, model, adapter):
    words = ["convert", "in/form.pdf", "--model", model, "--prompt", "Read."]
    assert command(*words).stdout != command(*words, "--lora", adapter).stdout


def test_a_missing_file_gives_1_and_a_bad_option_2(command, model):
    assert command("convert", "missing.pdf", "--model", model).status == 1
    assert command("convert", "in", "--pages", "0", "--model", model).status == 2
    assert command("convert", "in", "--no-such-flag").status == 2
    assert command("convert", "in", "-o", "in/form.pdf", "--model", model).status == 2


def test_a_closed_stdout_gives_141(model):
    words = ["convert", "in/form.pdf", "--model", model, "--prompt", "Read."]
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as stdout:
        done = subprocess.run([sys.executable, "-m", "lorgnette", *words], stdout=stdout)
    assert done.returncode == 141


def test_ctrl_c_gives_130(model):
    for number in range(200):
        Path(f"in/{number}.png").write_bytes(Path("in/scan.png").read_bytes() + bytes(number))
    command = [sys.executable, "-m", "lorgnette", "convert", "in", "-o", "new", "--model", model]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("[1/"))
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=DEADLINE)
    assert process.returncode == 130


def test_inspect_lists_modules_and_judges_an_adapter(command, model, adapter):
    listing = command("inspect", model)
    assert listing.status == 0
    assert "model.text_model.layers.N.self_attn.q_proj" in listing.stdout
    assert command("inspect", model, "--lora", adapter).status == 0
    assert command("inspect", model, "--lora", "in").status == 1
    assert "revision" in command("inspect", model, "--revision", "main").stderr
