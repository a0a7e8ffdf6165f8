import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import zlib

import psutil
import pytest

from examples.make_page import pdf, text
from lorgnette.cli.main import main
from pdfs import locked, slow_page
from serving import alive, until
from tiny import picture

COMMAND = [sys.executable, "-m", "lorgnette"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = [text(5, 10, word, size=30) for word in ("one", "two", "three")]
    (tmp_path / "three.pdf").write_bytes(pdf(*pages, size=(200, 40)))
    picture(200, 40).save(tmp_path / "photo.png")
    return tmp_path


@pytest.fixture
def convert(capsys):
    def convert(*args):
        status = main(["convert", *map(str, args)])
        return status, *capsys.readouterr()

    return convert


def test_the_example_page_with_real_weights(convert, docling, pytestconfig):
    status, out, err = convert(pytestconfig.rootpath / "examples/page.pdf", "--model", docling)
    assert status == 0
    assert re.search(r"^#+ A Short Guide to Lenses$", out, re.MULTILINE)
    assert "|B|250|4.0|Sewing|" in out.replace(" ", "")
    assert r"$$\frac{1}{f}=\frac{1}{u}+\frac{1}{v}$$" in out.replace(" ", "")
    assert "Converted 1 of 1 page" in err
    assert "native" in err


@pytest.mark.parametrize(
    "args", [["--help"], ["--version"], ["convert", "--help"], ["convert", "missing.pdf"]]
)
def test_torch_is_not_imported_before_it_is_needed(args):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *args], capture_output=True, text=True
    )
    assert "lorgnette.cli" in done.stderr
    assert not re.search(r"\| +torch$|Traceback", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--pages", "3-1"], "names no page"),
        (["-o", "photo.png/out"], "Cannot write"),
        ([], "model"),
    ],
)
def test_mistakes_take_one_line_and_are_found_before_the_model_loads(
    convert, folder, args, message
):
    (folder / "model").mkdir()
    status, out, err = convert("three.pdf", "--model", folder / "model", *args)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_file_reads_the_same_alone_printed_or_among_bad_files(convert, folder, tiny_vlm):
    bad = {
        "empty.pdf": b"",
        "words.pdf": b"not a PDF",
        "cut.pdf": pdf("")[:60],
        "locked.pdf": locked("secret"),
    }
    bad["half.png"] = (folder / "photo.png").read_bytes()[:-400]
    for name, content in bad.items():
        (folder / name).write_bytes(content)
    options = ["--model", tiny_vlm, "--prompt", "Read."]
    status, _, err = convert(".", "-o", "out", *options)
    assert status == 1
    for name, cause in zip(
        bad, ["empty", "not a PDF", "cut short", "--password", "truncated"], strict=True
    ):
        assert re.search(f"{name}.*{cause}", err.partition("Failed or doubtful")[2])
        assert (folder / "out" / name).with_suffix(".md").read_text().startswith("<!-- lorgnette: ")
    written = [(folder / "out" / name).read_bytes().decode() for name in ("three.md", "photo.md")]
    assert written[0] != written[1]
    assert convert("three.pdf", "photo.png", *options)[1] == "\n".join(written)
    convert("locked.pdf", "missing.pdf", "-o", "out", "--password", "secret", *options)
    assert "--password" not in (folder / "out/locked.md").read_text()
    assert not (folder / "out/missing.md").exists()


def test_an_enormous_image_is_refused_by_its_header(folder):
    content = bytearray((folder / "photo.png").read_bytes())
    content[16:24] = struct.pack(">II", 100_000, 100_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (folder / "huge.png").write_bytes(content)
    command = ["sh", "-c", 'ulimit -d 500000; exec "$@"', "sh", *COMMAND, "convert", "huge.png"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert done.returncode == 1
    assert re.search("huge.png: .*limits.image_pixels", done.stderr)


def test_cut_pages_and_pages_past_the_end_are_marked_in_order(convert, folder, tiny_vlm):
    endless = shutil.copytree(tiny_vlm, folder / "endless")
    (endless / "generation_config.json").write_text('{"eos_token_id": []}')
    status, out, err = convert(
        "three.pdf", "--pages", "3-4,1", "--model", endless, "--prompt", "Read."
    )
    assert status == 1
    assert re.findall(r"<!-- lorgnette: page (\d): (?:cut off|the model repeated)", out) == [
        "1",
        "3",
    ]
    assert "no page 4" in out
    assert "no page 4" in err
    assert "three.pdf, page 3: " in err


def test_a_model_that_cannot_give_the_format_is_refused(convert, tiny_vlm, tiny_lm):
    for model, format, message in (
        (tiny_vlm, "doctags", "does not write DocTags"),
        (tiny_lm, "md", "reads text only"),
    ):
        status, out, err = convert("photo.png", "--model", model, "--format", format)
        assert (status, out) == (2, "")
        assert message in err


def test_output_is_utf8_in_any_locale(folder, tiny_vlm):
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    command = [
        *COMMAND,
        "convert",
        "photo.png",
        "眼鏡 é.pdf",
        "--model",
        tiny_vlm,
        "--prompt",
        "Read.",
    ]
    assert (
        "眼鏡 é.pdf" in subprocess.run(command, capture_output=True, env=ascii_only).stdout.decode()
    )


@pytest.mark.parametrize(("event", "status"), [("interrupt", 130), ("closed pipe", 141)])
def test_an_early_end_leaves_no_traceback_and_no_worker(folder, tiny_vlm, event, status):
    (folder / "long.pdf").write_bytes(pdf(*[""] * 5000, size=(200, 40)))
    command = [
        *COMMAND,
        "convert",
        "photo.png",
        "long.pdf",
        "--model",
        tiny_vlm,
        "--prompt",
        "Read.",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        if event == "closed pipe":
            process.stdout.close()
        next(line for line in process.stderr if line.startswith("lorgnette: Loaded"))
        workers = psutil.Process(process.pid).children()
        if event == "interrupt":
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == status
    assert not any(worker.is_running() for worker in workers)


def test_no_child_outlives_a_command_that_is_killed_during_a_slow_page(folder, tiny_vlm):
    (folder / "slow.pdf").write_bytes(slow_page())
    with subprocess.Popen([*COMMAND, "convert", "slow.pdf", "--model", tiny_vlm]) as process:
        try:
            (renderer,) = until(psutil.Process(process.pid).children)
            until(lambda: renderer.cpu_times().user > 1.5)
        finally:
            process.kill()
    # The page's own time limit is 120 s, so that cannot be what ends the renderer.
    until(lambda: not alive([renderer]), 30)


def test_a_files_name_cannot_command_the_terminal_or_forge_a_line(convert, folder):
    name = "a\x1b[2J\nConverted 9 of 9 pages\u202e"
    (folder / "in").mkdir()
    (folder / "in" / f"{name}.pdf").touch()
    (folder / "in" / f"{name}.txt").touch()
    _, out, err = convert("in")
    for shown in out, err:
        assert r"a\x1b[2J\nConverted 9 of 9 pages\u202e.pdf" in shown
        assert not re.search("\x1b|\u202e|^Converted", shown, re.MULTILINE)


def test_a_terminal_is_told_the_time_left(convert, folder, tiny_vlm, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, _, err = convert("three.pdf", "--model", tiny_vlm, "--prompt", "Read.")
    assert re.search(r"about \d:\d\d:\d\d left", err)
