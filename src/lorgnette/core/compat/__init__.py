"""How vLLM's options and environment are answered. `core/vllm_options.py` joins the tables."""
