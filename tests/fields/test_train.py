"""`train` on the tiny Idefics3, from the data file to the folder's use."""

import base64
import errno
import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image

import lorgnette
from adapters import read_tensors
from examples.make_page import pdf, text
from labels import TRAIN_QUICKLY, write_rows, write_shapes
from lorgnette import LLM, EngineArgs, LoRARequest, SamplingParams
from lorgnette.cli.main import main
from lorgnette.engine.engine import Engine
from lorgnette.inputs.frontend import Frontend
from lorgnette.training import job, loop
from lorgnette.training.job import Run
from lorgnette.training.options import TrainOptions
from lorgnette.training.schedule import Schedule
from lorgnette.training.splitting import split
from oracle import chat_prompt, conversation
from serving import DEADLINE, Server, ask
from tiny import END, picture


@pytest.fixture
def train(tiny_vlm, shapes):
    def train(*options, data=shapes, output="out"):
        return main(["train", str(data), "-o", output, "--model", str(tiny_vlm), *options])

    return train


def saved(folder, name="lorgnette.json"):
    return json.loads(Path(folder, name).read_text())


def names_here():
    return sorted(path.name for path in Path().iterdir())


def labels_of(data):
    return [json.loads(line)["answer"] for line in data.read_text().splitlines()]


def assert_same_weights(folder, other):
    tensors = read_tensors(Path(folder))
    torch.testing.assert_close(tensors, read_tensors(Path(other)), rtol=0, atol=0)


def test_the_folder_alone_extracts_what_was_learnt(trained):
    data = write_shapes("new", count=4, seed=1)
    results = list(lorgnette.extract("new", lora=trained))
    assert [result.fields for result in results] == labels_of(data)
    assert [path.name for path in trained.parent.iterdir()] == ["adapter"]
    assert len({path.stat().st_mode for path in trained.iterdir()}) == 1


def test_only_the_chosen_parts_are_trained(trained, train):
    def layers(folder):
        names = (name.removeprefix("base_model.model.model.") for name in read_tensors(folder))
        return {name.split(".self_attn")[0].split(".mlp")[0].split(".proj")[0] for name in names}

    decoder = {"text_model.layers.0", "text_model.layers.1"}
    connector = {"connector.modality_projection"}
    assert layers(trained) == decoder | connector | {"vision_model.encoder.layers.1"}
    assert all(tensor.any() for tensor in read_tensors(trained).values())
    assert train("--epochs", "1", "--parts", "connector") == 0
    assert layers(Path("out")) == connector


def test_peft_and_its_processor_give_our_tokens_in_float32(trained, tiny_vlm):
    image = picture(150, 100, 3)  # On a picture unlike the training's, small differences show.
    prompt = saved(trained)["prompt"]
    base = transformers.AutoModelForImageTextToText.from_pretrained(tiny_vlm)
    model = PeftModel.from_pretrained(base, trained)
    processor = transformers.AutoProcessor.from_pretrained(trained)
    inputs = processor(
        text=chat_prompt(processor, prompt, [image]), images=[image], return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=60, do_sample=False)[0].tolist()
    (ours,) = LLM(tiny_vlm, dtype="float32").chat(
        conversation(prompt, [image]),
        SamplingParams(temperature=0, max_tokens=60),
        lora_request=LoRARequest("a", 1, trained),
    )
    assert inputs["pixel_values"].shape[1] == 1
    assert [*ours.prompt_token_ids, *ours.outputs[0].token_ids] == tokens


@pytest.mark.slow
def test_the_server_gives_the_answers_of_extract(trained, tiny_vlm):
    for seed in range(3):
        picture(150, 100, seed).save(f"{seed}.png")
    Path("3.pdf").write_bytes(pdf(text(50, 700, "one"), text(50, 700, "two")))
    expected = [result.fields for result in lorgnette.extract(".", lora=trained)]
    prompt = saved(trained)["prompt"]
    chats = [ask(prompt, Image.open(f"{seed}.png")) for seed in range(3)]
    content = base64.b64encode(Path("3.pdf").read_bytes()).decode()
    parts = [{"type": "file", "file": {"file_data": content}}, {"type": "text", "text": prompt}]
    chats.append([{"role": "user", "content": parts}])
    form = {"name": "fields", "schema": saved(trained, "schema.json")}
    with Server(tiny_vlm, "--lora-modules", f"ours={trained}") as server:
        replies = [
            server.openai.chat.completions.create(
                model="ours",
                messages=messages,
                response_format={"type": "json_schema", "json_schema": form},
            )
            for messages in chats
        ]
    assert [json.loads(reply.choices[0].message.content) for reply in replies] == expected


def test_training_sees_the_pixels_and_tokens_that_serving_does(trained, tiny_vlm, monkeypatch):
    turned = Image.Exif()
    turned[0x0112] = 6
    picture(150, 100).save("turned.jpg", exif=turned)
    picture(4200, 4100).save("huge.jpg")  # `convert` would scale this one down first.
    Path("two.pdf").write_bytes(pdf(text(50, 700, "one"), text(50, 700, "two")))
    names = ["turned.jpg", "huge.jpg", "two.pdf"]
    answer = {"colour": f"<image>{END}", "note": None}
    data = write_rows("a.jsonl", [{"file": name, "answer": answer} for name in names])
    with ExitStack() as stack:
        run = Run(data, TrainOptions(model=tiny_vlm, image_size=64), stack)
        in_training = [run.maker.cut(example) for example in run.examples]

    served = []
    add = Engine.add
    monkeypatch.setattr(
        Engine, "add", lambda engine, request: (served.append(request.prompt), add(engine, request))
    )
    for name in names:
        list(lorgnette.extract(name, lora=trained))
    # This is the way of an image that a client sends.
    frontend = Frontend(EngineArgs(tiny_vlm))
    for name in names[:2]:
        url = "data:image/jpeg;base64," + base64.b64encode(Path(name).read_bytes()).decode()
        chat = ask(saved(trained)["prompt"], url)
        planned = frontend.plan_own_chat(chat, LoRARequest("a", 1, trained))
        served.append(planned.reader.cut(planned))

    for ours, theirs in zip([*in_training, *in_training[:2]], served, strict=True):
        assert ours.token_ids == theirs.token_ids
        for image, other in zip(ours.images, theirs.images, strict=True):
            for tile, its in zip(image.tiles, other.tiles, strict=True):
                assert np.array_equal(tile.pixels, its.pixels)
    assert [prompt.token_ids for prompt in in_training] == [
        each.prompt_ids for each in run.examples
    ]
    # A label's text stays text, and only the last token is a special one.
    tokenizer = frontend.family.checkpoint.tokenizer
    *answer_ids, end_id = run.examples[0].answer_ids
    assert json.loads(tokenizer.decode(answer_ids, skip_special_tokens=True)) == answer
    assert end_id == tokenizer.token_to_id(END)
    # Each field has half of the loss. The second's tokens are its characters and the end token.
    second = len(' "note": null}') + 1
    first = len(answer_ids) + 1 - second
    assert run.examples[0].loss_weights == [0.5 / first] * first + [0.5 / second] * second


def test_a_text_adapter_is_trained_and_measured_by_its_error_rate(train, shapes, capsys):
    rows = [
        {"file": str(shapes.with_name(f"{index}.png")), "prompt": "Colour?", "answer": it["colour"]}
        for index, it in enumerate(labels_of(shapes))
    ]
    assert train(*TRAIN_QUICKLY, data=write_rows("a.jsonl", rows)) == 0
    assert saved("out")["prompt"] == "Colour?"
    assert not Path("out/schema.json").exists()
    assert main(["eval", str(write_rows("b.jsonl", rows[:2])), "--lora", "out"]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "error rate" in line]
    assert line.endswith("  0.0% (no interval)")


def test_the_folder_gets_the_prompt_that_most_rows_have(train, shapes, caplog):
    rows = [{"file": str(shapes.with_name(f"{index}.png")), "answer": "a"} for index in range(3)]
    rows[1]["prompt"] = rows[2]["prompt"] = "Colour?"
    assert train("--minutes", "0", data=write_rows("a.jsonl", rows)) == 0
    assert saved("out")["prompt"] == "Colour?"
    assert "the one that 2 of the 3 rows have" in caplog.text


@pytest.mark.parametrize(
    ("pages_of_files", "held_out_rows", "files_on_both_sides"),
    [([1] * 450, 16, 0), ([400, 10], 10, 0), ([200], 16, 1), ([5] * 100, 30, 0), ([1, 1], 1, 0)],
)
def test_the_rows_held_out_stay_near_their_share(
    pages_of_files, held_out_rows, files_on_both_sides
):
    examples = [
        SimpleNamespace(
            document=SimpleNamespace(source=SimpleNamespace(digest=str(file))),
            images_key=f"{file}:{page}",
        )
        for file, pages in enumerate(pages_of_files)
        for page in range(pages)
    ]
    for seed in range(4):
        training, validation = sides = split(examples, None, seed)
        assert (len(validation), len(training)) == (held_out_rows, len(examples) - held_out_rows)
        files = [{example.document.source.digest for example in side} for side in sides]
        assert len(files[0] & files[1]) == files_on_both_sides


def test_a_slow_start_leaves_the_steps_their_time(tiny_vlm, shapes):
    options = TrainOptions(model=tiny_vlm, epochs=1, minutes=60)
    job.train(shapes, Path("out"), options, began=time.monotonic() - 2 * 60 * 60)
    assert saved("out")["training"]["steps"] == 6


def test_the_best_step_is_kept(train, monkeypatch):
    weights = {}
    validate = loop.Loop._validate

    def record(its_loop):
        result = validate(its_loop)
        weights[result.step] = [each.clone() for each in its_loop._model.weights.values()]
        return result

    monkeypatch.setattr(loop.Loop, "_validate", record)
    monkeypatch.setattr(loop.Validation, "rank", property(lambda each: abs(each.step - 3)))
    assert train("--epochs", "1") == 0
    training = saved("out")["training"]
    assert (training["rows"], training["validation_rows"]) == (11, 1)
    assert (training["kept_step"], training["steps"]) == (3, 6)
    kept = sorted(tensor.sum().item() for tensor in read_tensors(Path("out")).values())
    assert kept == sorted(tensor.sum().item() for tensor in weights[3])


def test_a_run_that_diverges_keeps_its_best_step_if_it_has_one(train, monkeypatch, capsys):
    for good_steps, status in (0, 2), (2, 0):
        norms = iter([1.0] * good_steps + [math.nan])
        monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_, norms=norms: next(norms))
        assert train("--epochs", "1") == status
    assert "diverged at step 1. Lower --learning-rate" in capsys.readouterr().err
    assert saved("out")["training"]["steps"] == 2


def test_the_clock_shortens_a_run_and_says_what_is_left_out(train, caplog):
    assert train("--minutes", "0") == 0
    assert saved("out")["training"]["steps"] == 1
    assert "left out 9 of the 11 rows" in caplog.text
    assert "few of its answers will be right" in caplog.text
    schedule = Schedule(rows=10, epochs=4, batch_size=2, seconds=100, seed=0)
    assert schedule.progress(step=10, seconds=1) == 0.5
    assert schedule.progress(step=10, seconds=80) == 0.8
    assert sorted(row for step in range(5, 10) for row in schedule.batch(step)) == [*range(10)]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tiny_vlm, shapes):
    def start(output):
        command = [sys.executable, "-m", "lorgnette", "train", shapes, "-o", output]
        command += ["--model", tiny_vlm, "--epochs", "12"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    with start("out") as killed:
        next(line for line in killed.stderr if "validation loss" in line)
        killed.kill()
    assert killed.returncode == -signal.SIGKILL
    assert not Path("out").exists()
    _, resumed = start("out").communicate(timeout=DEADLINE)
    assert "Going on from step" in resumed
    start("whole").communicate(timeout=DEADLINE)
    assert_same_weights("out", "whole")
    assert names_here() == ["out", "whole"]


def test_a_full_disk_is_named_and_the_run_goes_on_later(train, monkeypatch, capsys, caplog):
    write_bytes = Path.write_bytes

    def fail_at(name, count):
        calls = []

        def write(path, content):
            calls.extend([path] if name in path.name else [])
            if len(calls) < count:
                return write_bytes(path, content)
            write_bytes(path, content[:10])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(Path, "write_bytes", write)

    for name, count in ("images", 3), ("state", 2), ("lorgnette.json", 1):
        fail_at(name, count)
        assert train("--epochs", "1") == 2
        assert "(No space left on device). Make room" in capsys.readouterr().err
        assert not Path("out").exists()
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert train("--epochs", "2") == 2
    assert "unfinished run with --epochs 1. Finish" in capsys.readouterr().err
    assert train("--epochs", "1", "--parts", "tower", "--image-size", "64") == 2
    assert "with no --image-size and --parts decoder. Finish" in capsys.readouterr().err
    assert train("--epochs", "1", data=write_shapes("others", seed=1)) == 2
    assert "unfinished run with other rows" in capsys.readouterr().err
    assert train("--epochs", "1") == 0
    assert "Going on from step 6" in caplog.text
    assert train("--epochs", "1", output="whole") == 0
    assert_same_weights("out", "whole")

    assert train("--epochs", "1") == 0
    assert "the result of this very run" in caplog.text
    for options in ["--epochs", "2"], ["--epochs", "1", "--minutes", "90"]:
        assert train(*options) == 2
        assert "exists already" in capsys.readouterr().err
    assert names_here() == ["others", "out", "whole"]


def test_all_rows_are_checked_before_any_training(train, shapes, caplog, capsys):
    picture(300, 200).save("whole.jpg")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:1000])
    Path("long.pdf").write_bytes(pdf(*[text(5, 5, "a")] * 9))
    rows = [{"file": name, "answer": "a"} for name in ("gone.jpg", "cut.jpg", "long.pdf")]
    rows += [{"file": "whole.jpg", "answer": "a"}, {"file": "whole.jpg", "answer": "a" * 2000}]
    assert train(data=write_rows("a.jsonl", rows)) == 2
    assert "has 4 bad rows" in capsys.readouterr().err
    errors = [record.message for record in caplog.records if record.levelname == "ERROR"]
    causes = {1: "cannot be read", 2: "truncated", 3: "has 9 pages", 5: "context has 1,024"}
    for error, (line, cause) in zip(errors, causes.items(), strict=True):
        assert error.startswith(f"a.jsonl, line {line}: ") and cause in error
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--parts", "towr"], "Did you mean tower?"),
        (["--tower-layers", "1"], "Add that to --parts"),
        (["--parts", "tower", "--tower-layers", "3"], "runs 2 layers"),
        (["--max-tiles", "3"], "takes --image-size"),
        (["--image-size", "5000"], "does not suit this model"),
        (["--device", "cuda:63"], "sees no GPU"),
        (["-o", "."], "Name a new folder"),
    ],
)
def test_bad_options_are_refused(train, options, cause, capsys):
    assert train(*options) == 2
    assert cause in capsys.readouterr().err
    assert not names_here()


def test_without_the_extra_only_train_is_refused(trained, shapes):
    program = f"""
import sys
sys.modules.update(transformers=None, peft=None)
from lorgnette.cli.main import main
assert main(["train", {str(shapes)!r}, "-o", "out"]) == 2
assert main(["extract", {str(shapes.with_name("1.png"))!r}, "--lora", {str(trained)!r}]) == 0
import lorgnette.evaluation.job, lorgnette.evaluation.report
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert 'pip install ".[train]"' in result.stderr
    assert json.loads(result.stdout)["fields"]["colour"] == "blue"
