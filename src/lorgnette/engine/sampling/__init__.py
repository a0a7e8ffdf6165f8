"""From rows of logits to tokens.

`planner.py` works out what is wanted of each row, as a `RowPlan`. A `Sampler` carries the plans
out. `plan.py` defines both, and `cpu.py` and `gpu.py` each hold a sampler.
"""
