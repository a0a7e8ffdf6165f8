"""vLLM's options that would change answers or security, and that we cannot honour."""

from typing import Any

from lorgnette.core import checks
from lorgnette.core.option import Dict, Kind, ListOf, Switch, Unsupported


def _switch(remedy: str) -> Unsupported:
    return Unsupported(remedy, (False,), Switch())


def _words(remedy: str) -> Unsupported:
    return Unsupported(remedy, ([],), ListOf(Kind()))


def _json(remedy: str) -> Unsupported:
    return Unsupported(remedy, ({},), Dict())


class _ImageLoading(Unsupported):
    """Judges only the settings for images, since a request with video or audio is refused."""

    def check(self, name: str, value: Any) -> None:
        super().check(name, checks.mapping(name, value).get("image"))


_GENERATES = "lorgnette only generates text. Use another server for embeddings and scores."
_ONE_MACHINE = "A model runs on one machine. For replicas on several, use `lorgnette serve --ray`."
_HTTP_ONLY = "The server speaks only HTTP, and takes whole requests. Use its routes under /v1."
_NO_PLUGINS = "No plug-in is loaded. Build a service of your own on AsyncLLMEngine."
_LOGPROBS_ONLY = "An answer reports only its tokens and their logprobs. Leave it out."
_ROPE = "Only plain and llama3 rotary positions are built. Set those with hf_overrides."
_ADAPTERS = "Only LoRA adapters are served. Pass them as lora_request or --lora-modules."
_OWN_CONFIG = "The model's own config.json is read. Change its values with hf_overrides."

REFUSED: dict[str, Unsupported] = {
    # Other tasks than generating text.
    "convert": Unsupported(_GENERATES, ("auto", "none")),
    "mm_encoder_only": _switch("The whole model is loaded. Call LLM.encode_images for embeddings."),
    "runner": Unsupported(_GENERATES, ("auto", "generate")),
    "task": Unsupported(_GENERATES, ("auto", "generate")),
    # What is loaded.
    "config_format": Unsupported(_OWN_CONFIG, ("auto", "hf")),
    "hf_config_path": Unsupported(_OWN_CONFIG),
    "long_lora_scaling_factors": _words(_ROPE),
    "quantization_config": _json("A number format covers all of the decoder. Use quantization."),
    "rope_scaling": _json(_ROPE),
    "rope_theta": Unsupported(_ROPE),
    "skip_tokenizer_init": _switch("Leave it out, and pass detokenize=False in SamplingParams."),
    "tokenizer_mode": Unsupported(
        "The tokenizer is read from the checkpoint's Hugging Face files. Leave it out.",
        ("auto", "hf", "slow"),
    ),
    "weight_transfer_config": _json("Weights are fixed. Restart, or load a new adapter."),
    # Adapters.
    "enable_prompt_adapter": _switch(_ADAPTERS),
    "lora_modules": _words("Pass lora_request with each call."),
    "lora_target_modules": _words(
        "An adapter is applied whole; save a copy without the modules to leave out."
    ),
    "prompt_adapters": _words(_ADAPTERS),
    "qlora_adapter_name_or_path": Unsupported(_ADAPTERS),
    # Prompts.
    "interleave_mm_strings": _switch(
        "For a template that takes strings, images come first. Use one that takes a list of parts."
    ),
    "media_io_kwargs": _ImageLoading(
        "A transparent image is laid on white. For another colour, flatten it first.",
        ({}, {"rgba_background_color": [255, 255, 255]}),
        Dict(),
    ),
    # Sampling and answers.
    "aux_output_config": _json(_LOGPROBS_ONLY),
    "enable_return_routed_experts": _switch(_LOGPROBS_ONLY),
    "enable_trace_replay": _switch("To score given tokens, send them with prompt_logprobs."),
    "logits_processors": _words(
        "Use logit_bias, allowed_token_ids, bad_words or repetition_detection."
    ),
    "logprobs_mode": Unsupported(
        "Logprobs are the model's own, before temperature and penalties. Leave it out.",
        ("raw_logprobs",),
    ),
    "masked_token_ids": _words("Use a request's logit_bias or bad_words."),
    "reasoning_config": Unsupported(
        "The markers of reasoning are fixed. Choose with reasoning_parser.",
        ({}, {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}),
        Dict(),
    ),
    "return_sampling_mask": _switch(_LOGPROBS_ONLY),
    "tool_call_parser": Unsupported("It is a flag of `lorgnette serve`. Leave it out here.", ("",)),
    "tool_server": Unsupported("The server never runs a tool. Run the calls in the client."),
    "tool_strict_level": Unsupported(
        'To hold a call to its schema, name the tool or "required" in tool_choice.', ("auto",)
    ),
    "watermark_config": _json("Answers carry no watermark. Leave it out."),
    # Code to load.
    "io_processor_plugin": Unsupported(_NO_PLUGINS),
    "middleware": Unsupported("Put a proxy in front, or build a service on AsyncLLMEngine.", ([],)),
    "model_class_overrides": _json(_NO_PLUGINS),
    "reasoning_parser_plugin": Unsupported("Choose a built-in one with reasoning_parser.", ("",)),
    "tool_parser_plugin": Unsupported("Choose a built-in one with --tool-call-parser.", ("",)),
    "worker_cls": Unsupported(_NO_PLUGINS, ("auto",)),
    "worker_extension_cls": Unsupported(_NO_PLUGINS, ("",)),
    # If these were passed over, a server would take a GPU or open a port that was not meant for it.
    "data_parallel_multi_port_external_lb": _switch("Start a server for each port."),
    "device_ids": Unsupported("Set CUDA_VISIBLE_DEVICES, or pass a device like cuda:1."),
    "grpc": _switch(_HTTP_ONLY),
    "grpc_port": Unsupported(_HTTP_ONLY),
    "headless": _switch(_ONE_MACHINE),
    "mm_tensor_refs_config": _json(_HTTP_ONLY),
    "nnodes": Unsupported(_ONE_MACHINE, (1,)),
    "node_rank": Unsupported(_ONE_MACHINE, (0,)),
    "tokens_only": _switch(_HTTP_ONLY),
    # Protections.
    "enable_ssl_refresh": _switch("The certificate is read once. Restart after renewing it."),
}
