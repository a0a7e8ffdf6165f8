"""Speed and quality measurements. Run them from the repository root with `python -m`.

These modules are the commands. docs/performance.md and docs/number-formats.md give their results.

- `speed`: lorgnette beside an earlier release, vLLM, llama-server and the machine's limits.
- `convert`: the same pages with lorgnette, transformers and llama-server.
- `load`: a server with several clients.
- `adapters`: the cost of a different adapter for each request.
- `shapes`: each family at its published shape, with random weights.
- `gpu`: the CUDA tests on a real GPU, and pages a second there at LightOnOCR's shape.
- `four_bit`: the speed and memory of a 4-bit checkpoint, in 4 bits and in 8.
- `quality`: the gate, which compares the default number formats with float32.
- `accuracy`: converted pages against their text layers and olmOCR-Bench's checks.
- `values`: the numbers and table cells of several converters' answers, side by side.

The others are their parts:

- `engines/` holds what is timed, with `job` as its input and `pages` as the pages under test.
- `speed` reads `speed_flags`, plans `workloads`, times them in `rounds` and checks for `same_work`.
  It also measures `startup` and `drafts`, and writes its `results` through `report` and `chart`.
- `limits` holds a run against the machine's peaks, for the work that `model_sizes` counts.
- `quality` compares by `scoring` with a stored `reference` run.
- `accuracy` runs `checks`, which finds a page's tables with `check_tables`.
- `values` reads the converters' files with `stored_answers`.
- `shapes` and `speed` build `dummy_models`. `shapes_peer` runs those in transformers, and
  `dummy_vllm` prepares them for vLLM.
- `flags`, `machine`, `page_requests`, `servers` and `tables` serve several commands.
"""
