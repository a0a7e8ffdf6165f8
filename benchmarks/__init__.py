"""Speed and quality measurements. Run them from the repository root with `python -m`.

These modules are the commands, and docs/performance.md gives their results:

- `speed`: lorgnette beside llama-server and the machine's limits. It runs `startup` too.
- `convert`: the same pages with lorgnette, transformers and llama-server.
- `load`: a server with several clients.
- `adapters`: the cost of a different adapter for each request.
- `shapes`: each family at its published shape, with random weights.
- `quality`: the gate, which compares the default number formats with float32.
- `accuracy`: converted pages against their text layers and olmOCR-Bench's checks.
- `unsure_numbers`: how well the model's own doubt finds the wrong numbers of a scan.

The others are their parts:

- `engines/` holds what is timed, with `job` as its input and `pages` as the pages under test.
- `speed` measures with `drafts` and `limits`, and writes its `results` through `report`.
- `quality` compares by `scoring` with a stored `reference` run.
- `accuracy` runs `checks`, which finds a page's tables with `check_tables`.
- `shapes` builds `dummy_models`, which `shapes_peer` runs in transformers.
- `flags`, `machine`, `page_requests`, `servers` and `tables` serve several commands.
"""
