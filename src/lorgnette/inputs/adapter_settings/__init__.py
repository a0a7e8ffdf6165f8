"""The settings that a trainer saved beside an adapter, and how they reach its requests.

1. `reading.py` compares a folder with the model, part by part: `image.py`, `tokenizer.py`,
   `template.py` and `generation.py`. Files that were merely saved again differ in nothing.
2. What differs is a `SettingChanges`, which `Family.with_changes` lays over the checkpoint.
3. `cache.py` keeps a `PromptReader` of that family, with which the frontend plans the requests.
4. Other tokens and other tiles give other cache keys by themselves. So the engine is told only the
   `AdapterVocabulary` of a request, and the `Levels` of its tiles.
"""
