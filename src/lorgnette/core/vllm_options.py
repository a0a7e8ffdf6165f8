"""vLLM's engine options that lorgnette does not act on. `EngineArgs` has those that it honours."""

from lorgnette.core.option import Kind, ListOf, Switch, Unsupported

# These cannot change an answer here. They tune machinery that we lack, or switch on something that
# is always on. Each kind only says how many words the flag takes.
HARMLESS: dict[str, Kind] = {
    "async_scheduling": Switch(),
    "attention_backend": Kind(),
    "block_size": Kind(),
    "compilation_config": Kind(),
    "cpu_offload_gb": Kind(),
    "disable_custom_all_reduce": Switch(),
    "disable_log_requests": Switch(),
    "disable_log_stats": Switch(),
    "distributed_executor_backend": Kind(),
    "enable_chunked_prefill": Switch(),
    "enable_log_requests": Switch(),
    "enable_lora": Switch(),
    "enable_lora_embedding_modules": Switch(),
    "enable_tower_connector_lora": Switch(),
    "fully_sharded_loras": Switch(),
    "lora_dtype": Kind(),
    "mm_encoder_tp_mode": Kind(),
    "mm_processor_cache_type": Kind(),
    "optimization_level": Kind(),
    "served_model_name": ListOf(Kind()),
    "skip_mm_profiling": Switch(),
    "swap_space": Kind(),
    "trust_remote_code": Switch(),
    "trust_request_mm_kwargs": Switch(),
    "use_tqdm_on_load": Switch(),
}

_USE_REPLICAS = "Start a server for each replica, or use `lorgnette serve --ray`."
_PARSE_THE_TEXT = "Parse the answer's text yourself."

REFUSED: dict[str, Unsupported] = {
    "data_parallel_size": Unsupported(_USE_REPLICAS, (1,)),
    "enable_prompt_embeds": Unsupported("Pass text or token ids.", (False,), Switch()),
    "kv_cache_dtype": Unsupported("The cache's type follows dtype.", ("auto",)),
    "kv_transfer_config": Unsupported(_USE_REPLICAS),
    "logits_processors": Unsupported(
        "Use logit_bias, allowed_token_ids, bad_words or repetition_detection.",
        ([],),
        ListOf(Kind()),
    ),
    "logprobs_mode": Unsupported(
        "Logprobs are the model's own, before temperature and penalties.", ("raw_logprobs",)
    ),
    "lora_modules": Unsupported("Pass lora_request with each call.", ([],), ListOf(Kind())),
    "lora_target_modules": Unsupported(
        "An adapter is applied whole; save a copy without the modules to leave out.",
        ([],),
        ListOf(Kind()),
    ),
    "runner": Unsupported("lorgnette only generates text.", ("auto", "generate")),
    "scheduling_policy": Unsupported("Requests start in the order given.", ("fcfs",)),
    "skip_tokenizer_init": Unsupported(
        "Leave it out, and pass detokenize=False in SamplingParams.", (False,), Switch()
    ),
    "tokenizer_mode": Unsupported(
        "The tokenizer is read from the checkpoint's own files.", ("auto", "hf")
    ),
    "tool_call_parser": Unsupported(_PARSE_THE_TEXT, ("",)),
}
