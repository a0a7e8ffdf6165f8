import argparse
import json
import re
import shlex
import subprocess
import sys

import pytest

from lorgnette import EngineArgs
from lorgnette.cli import flags, serve
from lorgnette.cli.main import main
from lorgnette.core.errors import InputError
from lorgnette.core.limits import Limits
from lorgnette.core.option import declared_options

HARMLESS = [
    "--enable-lora",
    "--enable-tower-connector-lora",
    "--enable-lora-embedding-modules",
    "--trust-remote-code",
    "--lora-dtype bfloat16",
    "--fully-sharded-loras",
    "--enable-chunked-prefill",
    "--no-enable-chunked-prefill",
    "--async-scheduling",
    "--block-size 16",
    "--mm-processor-cache-type shm",
    "--mm-encoder-tp-mode data",
    "--skip-mm-profiling",
    "--attention-backend FLASH_ATTN",
    """--compilation-config '{"mode": 3}'""",
    "-cc.mode=3",
    "-O3",
    "-O 2",
    "--disable-custom-all-reduce",
    "--disable-log-stats",
    "--enable-log-requests",
    "--swap-space 4",
    "--disable-log-requests",
    "--disable-chunked-prefill",
    "-dp 2",
    "-ep",
    "-dcp=2",
    "-ac.backend FLASH_ATTN",
    "-cc.custom_ops+ none",
    "--kv-cache-dtype fp8",
    "--scheduling-policy priority",
    "--load-format runai_streamer",
    "--guided-decoding-backend xgrammar",
    "--enable-reasoning",
    """--kv-transfer-config '{"kv_role": "kv_both"}'""",
    """-sc '{"method": "eagle", "model": "draft", "num_speculative_tokens": 3}'""",
    "--speculative-model draft",
]
REFUSED = [
    "--logits-processors a.B c.D",
    "--lora-target-modules q_proj v_proj",
    "--middleware a.b",
    "--runner pooling",
    "--task embed",
    "--headless",
    "--enable-ssl-refresh",
    "--tokenizer-mode mistral",
    """--rope-scaling '{"rope_type": "yarn"}'""",
]


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in (
        "API_KEY",
        "ALLOW_RUNTIME_LORA_UPDATING",
        "CPU_KVCACHE_SPACE",
        "LORA_RESOLVER_CACHE_DIR",
    ):
        monkeypatch.delenv(f"VLLM_{name}", raising=False)


def read(line):
    parser = argparse.ArgumentParser()
    serve.register(parser.add_subparsers())
    args, settings, _ = serve.read_options(
        parser.parse_args(flags.normalize(["serve", *shlex.split(line)]))
    )
    return {
        name: getattr(each, name) for each in (args, settings) for name in each.__dataclass_fields__
    }


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("--model m", {}),
        (
            "m -tp 2 -pp 3 --device cuda:1",
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 3, "device": "cuda:1"},
        ),
        ("m -tp 1 -pp 1 -dp 1 -q None --kv-cache-dtype auto", {}),
        ("m --scheduling-policy fcfs --runner generate", {}),
        ("m --no-enable-prompt-embeds --no-enable-auto-tool-choice", {}),
        ("m --task generate --tokenizer-mode slow --reasoning-parser none --hf-overrides None", {}),
        ("m --media-io-kwargs.video.num_frames 8 --shutdown-timeout 0", {}),
        (
            "m --tensor-parallel 2 --kv-cache-memory=5000",
            {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 5000},
        ),
        ("m --device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("m --disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--disable-mm-preprocessor-cache m", {"mm_processor_cache_gb": 0}),
        (
            "m --limit-mm-per-prompt image=8,video=0",
            {"limit_mm_per_prompt": {"image": 8, "video": 0}},
        ),
        (
            "m --hf-overrides.names+ a,b --hf-overrides.names+=c",
            {"hf_overrides": {"names": ["a", "b", "c"]}},
        ),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        (
            """--allowed-methods '["GET", "POST"]' --allowed-headers X-A m""",
            {"allowed_methods": ["GET", "POST"], "allowed_headers": ["X-A"]},
        ),
        ("m --max-model-len auto", {}),
        ("m --max-model-len -1", {}),
        ("--max_model_len=8k m", {"max_model_len": 8000}),
        ("m --kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 << 29}),
        (
            "m --no-enable_prefix_caching --enforce-eager",
            {"enable_prefix_caching": False, "enforce_eager": True},
        ),
        ("m --limit-mm-per-prompt.image 2", {"limit_mm_per_prompt": {"image": 2}}),
        (
            "m --limits.prompts=3 --limits.stop-strings 4",
            {"limits": {"prompts": 3, "stop_strings": 4}},
        ),
        (
            """m --mm-processor-kwargs '{"size": {"a": 1}}' """
            "--mm-processor-kwargs.size.longest_edge 1K",
            {"mm_processor_kwargs": {"size": {"a": 1, "longest_edge": 1024}}},
        ),
        (
            "m --served-model-name a_b c --api-key k_1 k2",
            {"served_model_name": ["a_b", "c"], "api_key": ["k_1", "k2"]},
        ),
        (
            """m --lora-modules a=/x=1 '{"name": "b", "path": "/y", "base_model_name": "m"}'""",
            {"lora_modules": {"a": "/x=1", "b": "/y"}},
        ),
        (
            """m --lora-modules '{"name": "b", "path": "/y", "is_3d_lora_weight": false}'""",
            {"lora_modules": {"b": "/y"}},
        ),
        (
            """m --allowed-origins '["http://a", "http://b"]'""",
            {"allowed_origins": ["http://a", "http://b"]},
        ),
        (
            "m --hf-token --mm-processor-cache-gb 0.5",
            {"hf_token": True, "mm_processor_cache_gb": 0.5},
        ),
        ("m --host :: --port 1 --root-path /a_b", {"host": "::", "port": 1, "root_path": "/a_b"}),
    ],
)
def test_syntax(line, changes):
    assert read(line) == read("m") | changes


@pytest.mark.parametrize("flag", HARMLESS)
def test_a_harmless_flag_changes_nothing_and_gets_one_notice(flag, caplog):
    assert read(f"m {flag}") == read("m")
    assert caplog.text.count("no effect") == 1
    assert read(f"{flag} m") == read("m")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (f"m {flag}", flag.split()[0][2:].replace("-", ".") + " is not supported")
            for flag in REFUSED
        ),
        ("m -tp 0", "tensor_parallel_size"),
        ("m -pp 0", "pipeline_parallel_size"),
        ("m --media-io-kwargs.image.a 1 --media-io-kwargs.video.b 2", "media_io_kwargs"),
        ("m --load-format tensorizer", "load_format"),
        ("m --allowed-methods GET,POST", "takes a JSON list"),
        ("m --ssl-ca-certs a --ssl-cert-reqs 2", "protects nothing without https"),
        ("m --ssl-certfile a --ssl-cert-reqs 2", "Pass --ssl-ca-certs"),
        ("m --ssl-certfile a --ssl-ca-certs ''", "protect nothing"),
        ("m --ssl-certfile a --ssl-ciphers HIGH --ray", "Ray Serve cannot apply --ssl-ciphers"),
        ("m -q gguf", "quantization"),
        ("", "Name the model"),
        ("m --port 70000", "--port"),
        ("m --api-key ''", "empty"),
        ("m --ssl-certfile ''", "turn https off"),
        ("m --lora-modules a", "name=path"),
        ("m --lora-modules a=b a=c", "each name once"),
        ("m --limits.prompts", "needs a value"),
        ("m --limits.promts 1", "promts"),
        ("m --config missing.yaml", "missing.yaml"),
    ],
)
def test_refusals_name_the_flag(line, message):
    with pytest.raises(InputError, match=message):
        read(line)


def test_a_misspelt_flag_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "m", "--kv_cahce_dtype=fp8"])
    assert capsys.readouterr().err.endswith("Did you mean --kv-cache-dtype?\n")


def test_environment_variables_give_way_to_flags(monkeypatch):
    plain = read("m")
    assert (plain["api_key"], plain["allow_runtime_lora_updating"]) == ([], False)
    values = {
        "API_KEY": "k",
        "ALLOW_RUNTIME_LORA_UPDATING": "True",
        "CPU_KVCACHE_SPACE": "2",
        "LORA_RESOLVER_CACHE_DIR": "a",
    }
    for name, value in values.items():
        monkeypatch.setenv(f"VLLM_{name}", value)
    names = (
        "api_key",
        "allow_runtime_lora_updating",
        "kv_cache_memory_bytes",
        "lora_resolver_cache_dir",
    )
    assert read("m") == plain | dict(zip(names, [["k"], True, 2 << 30, "a"], strict=True))
    line = (
        "m --api-key j --no-allow-runtime-lora-updating "
        "--kv-cache-memory-bytes 1m --lora-resolver-cache-dir b"
    )
    assert read(line) == plain | dict(zip(names, [["j"], False, 10**6, "b"], strict=True))


def test_a_config_file_gives_way_to_flags(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(
        "model: m\nport: 1\nmax_model_len: 8K\nenable-prefix-caching: false\n"
        "trust-remote-code: true\nrevision:\nlimit-mm-per-prompt: {image: 2}\n"
        "lora-modules: [a=/x, {name: b, path: /y}]\nserved-model-name: [c, d]\n"
    )
    same = (
        "--port 1 --max-model-len 8K --no-enable-prefix-caching "
        "--lora-modules a=/x b=/y --served-model-name c d"
    )
    expected = read(f"m {same} --limit-mm-per-prompt '{json.dumps({'image': 2})}'")
    assert read(f"--config {path}") == expected
    assert read(f"--port 2 other --config={path}") == expected | {"port": 2, "model": "other"}
    for content in "[1]", "a: [", "config: other.yaml":
        path.write_text(content)
        with pytest.raises(InputError, match=r"serve\.yaml"):
            read(f"m --config {path}")


@pytest.fixture
def config(tmp_path):
    def read_config(content):
        (tmp_path / "serve.yaml").write_text(content)
        return read(f"m --config {tmp_path / 'serve.yaml'}")

    return read_config


@pytest.mark.parametrize("value", ["", "#Xk29", "[]", "null", "~", "''", "' '", "[a, null]", "&k"])
def test_an_empty_key_in_a_config_is_refused(config, value):
    with pytest.raises(InputError, match="empty"):
        config(f"api-key: {value}")


def test_an_empty_key_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(InputError, match="VLLM_API_KEY is set but empty"):
        read("m")
    assert read("m --api-key k")["api_key"] == ["k"]


@pytest.mark.parametrize("flag", ["ssl-certfile", "ssl-keyfile", "allowed-media-domains"])
def test_a_blank_protection_in_a_config_is_refused(config, flag):
    with pytest.raises(InputError, match="protect nothing"):
        config(f"{flag}: #value")
    assert config(f"{flag}: null") == read("m")


def test_another_blank_value_takes_its_default_with_a_notice(config, caplog):
    assert config("served-model-name: #1") == read("m")
    assert "served_model_name is empty" in caplog.text


@pytest.mark.parametrize(
    "text",
    ["0123", "1.10", "1_000", "0x1F", "1e3", "12:30", "no", "on", "2026-01-02", ".inf", "-a_b"],
)
def test_text_in_a_config_stays_as_typed(config, text):
    found = config(
        f"api-key: {text}\nserved-model-name: [a, {text}]\nrevision: {text}\n"
        f"lora-modules:\n  - name: {text}\n    path: {text}\n"
    )
    assert (found["api_key"], found["served_model_name"]) == ([text], ["a", text])
    assert (found["revision"], found["lora_modules"]) == (text, {text: text})


def test_numbers_and_switches_in_a_config_are_read_as_people_mean_them(config):
    found = config(
        "port: 0800\nmax-num-seqs: 010\nenforce-eager: yes\nno-speculation: true\nhf-token: true\n"
        "limits.choices: 2\nlimits: {compile_seconds: 0.50}\n"
        "default-chat-template-kwargs: {code: 0123, day: 2026-01-02, 7: off}\n"
    )
    assert (found["port"], found["max_num_seqs"]) == (800, 10)
    assert (found["enforce_eager"], found["speculation"], found["hf_token"]) == (True, False, True)
    assert found["limits"] == {"choices": 2, "compile_seconds": 0.5}
    variables = {"code": "0123", "day": "2026-01-02", "7": False}
    assert found["default_chat_template_kwargs"] == variables


def test_a_config_takes_the_other_spellings_of_flags(config):
    found = config(
        "disable-prefix-caching: true\nlimit-mm-per-prompt: image=2\nallowed-methods: [GET]\n"
    )
    line = "m --no-enable-prefix-caching --limit-mm-per-prompt.image 2 --allowed-methods GET"
    assert found == read(line)


@pytest.mark.parametrize("second", ["api-key", "api_key"])
def test_a_flag_given_twice_in_a_config_gets_a_notice(config, caplog, second):
    assert config(f"api-key: a\n{second}: b")["api_key"] == ["b"]
    assert "more than once" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot: 1", "Did you mean port"),
        ("port: eighty", "port must be a number"),
        ("enforce-eager: maybe", "true or false"),
        ("limits: 3", "must be a mapping"),
        ("revision: [a, b]", "takes one value"),
    ],
)
def test_a_bad_value_in_a_config_is_named(config, content, message):
    with pytest.raises(InputError, match=message):
        config(content)


def test_a_configs_syntax_error_does_not_quote_the_key(config):
    with pytest.raises(InputError, match="line 1") as refusal:
        config("api-key: secret: x")
    assert "secret" not in str(refusal.value)


def test_help_describes_every_engine_flag_and_limit(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    shown = "".join(capsys.readouterr().out.split())
    for declared in (declared_options(EngineArgs) | declared_options(Limits)).values():
        assert "".join(declared.help.split()) in shown


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "lorgnette", "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--lora-modules" in done.stdout
    assert "lorgnette.cli.serve" in done.stderr
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
