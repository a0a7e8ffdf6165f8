"""The released names, import paths, arguments and environment variables of the Python API."""

import asyncio
import base64
import inspect
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import lorgnette
from lorgnette import LLM, AsyncEngineArgs, AsyncLLMEngine, EngineArgs, LoRARequest, SamplingParams
from lorgnette.multimodal.utils import encode_image_base64, fetch_image
from lorgnette.sampling_params import RequestOutputKind, StructuredOutputsParams

SIGNATURES = json.loads((Path(__file__).parent / "a3dc4e6" / "signatures.json").read_text())
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)

# vLLM's keywords that the release accepts although it does not act on them, each with such a value.
ACCEPTED = {
    "async_scheduling": True,
    "attention_backend": "FLASH_ATTN",
    "block_size": 16,
    "compilation_config": {"mode": 3},
    "cpu_offload_gb": 1.5,
    "data_parallel_size": 1,
    "disable_custom_all_reduce": True,
    "disable_log_requests": True,
    "disable_log_stats": True,
    "distributed_executor_backend": "mp",
    "enable_chunked_prefill": True,
    "enable_log_requests": True,
    "enable_lora": True,
    "enable_lora_embedding_modules": True,
    "enable_mm_embeds": False,
    "enable_prompt_embeds": False,
    "enable_tower_connector_lora": True,
    "fully_sharded_loras": True,
    "kv_cache_dtype": "auto",
    "kv_transfer_config": None,
    "logits_processors": [],
    "logprobs_mode": "raw_logprobs",
    "lora_dtype": "bfloat16",
    "lora_modules": [],
    "lora_target_modules": [],
    "mm_encoder_tp_mode": "data",
    "mm_processor_cache_type": "shm",
    "optimization_level": 2,
    "quantization": None,
    "reasoning_parser": "",
    "runner": "generate",
    "scheduling_policy": "fcfs",
    "served_model_name": "name",
    "skip_mm_profiling": True,
    "skip_tokenizer_init": False,
    "swap_space": 4,
    "tokenizer_mode": "hf",
    "tool_call_parser": "",
    "trust_remote_code": True,
    "trust_request_mm_kwargs": True,
    "use_tqdm_on_load": False,
}


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model)


def question(image):
    content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_call_that_the_release_took_still_binds(name):
    found = pkgutil.resolve_name(name)
    if SIGNATURES[name] is None:
        assert found is not None
        return
    parameters = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
    by_name = {parameter.name: parameter for parameter in parameters}
    released_names = {word.partition("=")[0] for word in SIGNATURES[name]}
    positional = True
    for position, word in enumerate(SIGNATURES[name]):
        if word == "*":
            positional = False
        elif word == "**":
            assert parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
        else:
            keyword, _, default = word.partition("=")
            assert by_name[keyword].kind is not inspect.Parameter.POSITIONAL_ONLY
            if positional:
                assert parameters[position].name == keyword
                assert parameters[position].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
            if default:
                assert repr(by_name[keyword].default) == default
    for parameter in parameters:
        if parameter.name not in released_names and parameter.kind is not parameter.VAR_KEYWORD:
            assert parameter.default is not parameter.empty, f"{parameter.name} is new and required"


def test_engine_options_keep_their_names_and_defaults(released, monkeypatch):
    monkeypatch.delenv("LORGNETTE_DEVICE", raising=False)
    defaults = released("engine_defaults.json")
    for args in EngineArgs("model"), EngineArgs("model", **defaults):
        assert {name: getattr(args, name) for name in defaults} == defaults
    assert EngineArgs("model", **dict.fromkeys(defaults)) == EngineArgs("model")
    assert EngineArgs("model", **ACCEPTED).model == "model"


def test_every_limit_can_be_set(released):
    limits = released("limits.json")
    assert EngineArgs("model", limits=limits).limits == limits


def test_constants_keep_their_values():
    assert {kind.name: kind.value for kind in RequestOutputKind} == {
        "CUMULATIVE": 0,
        "DELTA": 1,
        "FINAL_ONLY": 2,
    }
    assert isinstance(lorgnette.__version__, str)
    assert lorgnette.TextPrompt(prompt="a") == {"prompt": "a"}
    assert lorgnette.TokensPrompt(prompt_token_ids=[1]) == {"prompt_token_ids": [1]}


def test_mistakes_raise_value_error(llm):
    for mistake in (
        lambda: EngineArgs("model", no_such_option=1),
        lambda: SamplingParams(temperature=-1),
        lambda: LLM("/no/such/folder"),
        lambda: llm.generate("a", SamplingParams(max_tokens=10_000)),
    ):
        with pytest.raises(ValueError, match=r"\w"):
            mistake()


def test_environment_variables(monkeypatch):
    monkeypatch.setenv("LORGNETTE_DEVICE", "cuda:1")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "2")
    args = EngineArgs("model")
    assert (args.device, args.kv_cache_memory_bytes) == ("cuda:1", 2 << 30)


def test_the_cpu_level_and_threads_can_be_set(model):
    script = "import sys, lorgnette; lorgnette.LLM(sys.argv[1])"
    environment = os.environ | {"LORGNETTE_CPU_LEVEL": "portable", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, model]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "portable" in done.stderr
    assert "1 thread" in done.stderr


def test_outputs_keep_their_fields(llm, adapter):
    lora = LoRARequest("name", 1, adapter)
    params = SamplingParams(
        temperature=0,
        max_tokens=3,
        ignore_eos=True,
        logprobs=2,
        prompt_logprobs=0,
    )
    (output,) = llm.generate("ab", params, lora_request=lora, use_tqdm=False)
    assert (output.prompt, len(output.prompt_token_ids), output.finished) == ("ab", 2, True)
    assert (output.lora_request, output.num_cached_tokens) == (lora, 0)
    assert output.prompt_logprobs[0] is None
    assert output.metrics.arrival_time <= output.metrics.finished_time
    (answer,) = output.outputs
    assert (answer.index, answer.finish_reason, answer.stop_reason) == (0, "length", None)
    assert answer.logprobs[0][answer.token_ids[0]].rank == 1
    assert answer.cumulative_logprob < 0


def test_images_and_their_embeddings_give_one_answer(llm, scan):
    image = fetch_image(str(scan))
    assert base64.b64decode(encode_image_base64(image)).startswith(b"\x89PNG")
    (embeddings,) = llm.encode_images([image])
    assert embeddings.tensor.ndim == 2
    prompts = [
        {"prompt": "<image>What?", "multi_modal_data": {"image": each}, "cache_salt": str(salt)}
        for salt, each in enumerate([image, embeddings])
    ]
    first, second = llm.generate(prompts, GREEDY, use_tqdm=False)
    assert first.outputs[0].token_ids == second.outputs[0].token_ids


def test_structured_output(llm):
    form = StructuredOutputsParams(choice=["yes", "no"])
    (output,) = llm.generate("a", SamplingParams(structured_outputs=form), use_tqdm=False)
    assert output.outputs[0].text in ("yes", "no")


def test_the_tokenizer_keeps_its_methods(llm):
    tokenizer = llm.get_tokenizer()
    ids = tokenizer.encode("ab", add_special_tokens=False)
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab"
    assert tokenizer.batch_decode([ids]) == ["ab"]
    assert tokenizer.convert_tokens_to_ids(tokenizer.convert_ids_to_tokens(ids)) == ids
    assert tokenizer.get_vocab()[tokenizer.eos_token] == tokenizer.eos_token_id
    assert tokenizer.pad_token_id == tokenizer.convert_tokens_to_ids(tokenizer.pad_token)
    assert tokenizer.bos_token_id is None
    assert tokenizer.unk_token_id is None
    messages = [{"role": "user", "content": "ab"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert text == "<|turn|>user:ab<|end|>\n<|turn|>assistant:"


def test_metrics_keep_their_names(llm):
    llm.generate("a", GREEDY, use_tqdm=False)
    values = {metric.name: metric.value for metric in llm.get_metrics()}
    assert values["vllm:generation_tokens"] >= 4
    names = """
        num_requests_running num_requests_waiting kv_cache_usage_perc images_in_use adapters_in_use
        num_preemptions prefix_cache_queries prefix_cache_hits mm_cache_queries mm_cache_hits
        prompt_tokens generation_tokens requests_started requests_ended encode_seconds
        prefill_seconds decode_seconds decode_steps spec_decode_num_draft_tokens
        spec_decode_num_accepted_tokens
    """
    assert {f"vllm:{name}" for name in names.split()} <= values.keys()
    assert llm.reset_prefix_cache() is True


def test_the_async_engine_answers_as_llm_does(llm, model, scan):
    messages = question(fetch_image(str(scan)))
    (expected,) = llm.chat(messages, GREEDY, use_tqdm=False)
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model))

    async def last_output():
        await engine.check_health()
        return [output async for output in engine.chat(messages, GREEDY, "id")][-1]

    try:
        output = asyncio.run(last_output())
    finally:
        engine.shutdown()
    assert (output.request_id, output.finished) == ("id", True)
    assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    assert engine.errored
    with pytest.raises(RuntimeError, match="shut down"):
        asyncio.run(engine.check_health())
