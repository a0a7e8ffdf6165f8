"""From labelled documents to a LoRA adapter. Only this package imports transformers and PEFT.

1. `examples.py` turns each row into the tokens and tiles that serving would make of it, and
   `splitting.py` holds some out.
2. `frozen.py` computes what the layers that are not trained make of those tiles, and `caching.py`
   keeps that.
3. `loop.py` trains the model of `model.py`, at the pace of `schedule.py`. It keeps its state in a
   `WorkFolder`, so that it can be resumed.
4. `saving.py` writes the adapter's folder.

`job.py` runs these in turn. `families.py` has all that differs between the model families.
"""
