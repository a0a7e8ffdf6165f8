"""LoRA adapters: reading PEFT's files, fitting them to a model, and keeping them loaded.

An adapter takes these forms, in this order, on its way from a request to a forward pass.

1. A `LoRARequest` (`core/lora_request.py`) names the adapter by a path or a hub id.
2. `inputs/adapters.py` turns that into a stack of folders. An adapter that the model ships with
   comes first, and the request's own lies on top of it. The settings in that folder, such as its
   chat template, go another way: see `inputs/adapter_settings/`.
3. `AdapterStore.claim` (`store.py`) gives the request an `AdapterHandle` for those folders at once.
   Unless the adapter is loaded already, the store does steps 4 to 8 between decoding steps, and
   then puts the result in the handle.
4. A `PeftFolder` (`peft.py`) opens one folder and groups its tensors into a `SavedModule` for each
   module that was trained.
5. The `Matcher` (`matching.py`) finds the `Site` of each saved module, which is its place in the
   model (`sites.py`), and refuses what does not fit. Each pair of the two is a `Match`.
   `lorgnette inspect` stops here, so it reads the checkpoint's files but loads no model.
6. `build_adapter` (`building.py`) folds all the matches of a site into one `WeightChange`: plain
   tensors that say how the site differs from the base model.
7. The layer that owns a site turns the changes into a variant: weights in the backend's own form,
   which the layer can use in place of its `base`.
8. An `Adapter` (`core/adapter.py`) holds the variants by layer, and digests for the cache keys.
9. A `Routing` (`core/batch.py`) lists the adapters of one forward pass and says which of them each
   row takes. Every layer asks it for the weights to use.
"""
