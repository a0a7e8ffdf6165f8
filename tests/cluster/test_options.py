import subprocess
import sys
from pathlib import Path

import pytest

from lorgnette import EngineArgs, convert
from lorgnette.cli.main import main
from lorgnette.cluster.placement import (
    ReplicaPlan,
    fit_to_reservation,
    plan_replicas,
    with_absolute_paths,
)
from lorgnette.core.errors import InputError


@pytest.fixture(autouse=True)
def any_device(monkeypatch):
    monkeypatch.delenv("LORGNETTE_DEVICE")


def planned(sizes, replicas=None, most=1000, **options):
    return plan_replicas(
        [{"CPU": cores, "GPU": gpus} for cores, gpus in sizes],
        EngineArgs("m", **options),
        replicas,
        most,
    )


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ([(2, 0)], {}, ReplicaPlan(1, 2, 0)),
        ([(0, 0), (16, 0), (16, 0)], {}, ReplicaPlan(4, 8, 0)),
        ([(16, 0), (16, 0)], {"most": 2}, ReplicaPlan(2, 16, 0)),
        ([(3, 0), (3, 0)], {"replicas": 3}, ReplicaPlan(3, 1, 0)),
        ([(4, 0), (1, 0)], {"tensor_parallel_size": 2}, ReplicaPlan(1, 4, 0)),
        ([(64, 0), (16, 4)], {}, ReplicaPlan(4, 4, 1)),
        ([(16, 4)], {"device": "cpu"}, ReplicaPlan(2, 8, 0)),
        ([(16, 1)], {"replicas": 3}, ReplicaPlan(3, 5, 0.3333)),
        (
            [(16, 5), (16, 3)],
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
            ReplicaPlan(1, 16, 4),
        ),
    ],
)
def test_replicas_fill_the_cluster(sizes, options, expected):
    assert planned(sizes, **options) == expected


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([(0, 0)], {}),
        ([(1, 0), (1, 0)], {"replicas": 3}),
        ([(8, 0)], {"device": "cuda"}),
        ([(2, 1)], {"replicas": 3}),
        ([(8, 1), (8, 1)], {"tensor_parallel_size": 2}),
        ([(8, 2)], {"tensor_parallel_size": 2, "replicas": 2}),
    ],
)
def test_replicas_that_could_never_start_are_refused(sizes, options):
    with pytest.raises(InputError, match="no room"):
        planned(sizes, **options)


def test_a_replica_keeps_within_what_it_holds():
    args, threads = fit_to_reservation(
        EngineArgs("m", gpu_memory_utilization=0.8), {"CPU": 3, "GPU": 0.25}
    )
    assert (args.device, args.gpu_memory_utilization, threads) == ("cuda", 0.2, 3)
    args, threads = fit_to_reservation(EngineArgs("m", tensor_parallel_size=2), {"CPU": 8})
    assert (args.device, args.gpu_memory_utilization, threads) == ("cpu", None, 8)


def test_paths_become_absolute_and_hub_ids_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "lora", "auto":
        Path(name).mkdir()
    args = with_absolute_paths(
        EngineArgs("org/model", default_mm_loras={"image": "lora"}, chat_template="{{ x }}" * 999)
    )
    assert (args.model, args.generation_config, args.chat_template) == (
        "org/model",
        "auto",
        "{{ x }}" * 999,
    )
    assert args.default_mm_loras == {"image": str(tmp_path / "lora")}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("convert a.pdf --replicas 2", "Add --ray"),
        ("convert a.pdf --replicas 0 --ray", "replicas"),
        ("convert a.pdf --device cuda:1 --ray", "Ray chooses"),
        ("convert --ray a.pdf b.pdf", "put --ray last"),
        ("convert a.pdf --ray ray://head:10001", "HOST:PORT"),
        ("serve m --replicas 2", "Add --ray"),
        ("serve --ray org/model", "put --ray last"),
        ("serve m --ray --uds s", "Unix socket"),
        ("serve m --ray --allow-runtime-lora-updating", "only one"),
        ("serve m --ray auto --port 0", "--port 0"),
    ],
)
def test_refusals(line, words, capsys):
    with pytest.raises(SystemExit) as end:
        sys.exit(main(line.split()))
    assert end.value.code == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"port": 1}, "http_options"),
        ({"colour": 1}, "colour is not a flag"),
        ({"max_num_seqs": "x"}, "max_num_seqs must be a number"),
        ({"api_key": None}, "api_key is empty"),
    ],
)
def test_the_builder_refuses(args, words):
    from lorgnette.ray_serve import build

    with pytest.raises(InputError, match=words):
        build({"model": "m"} | args)


def test_without_ray_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"lorgnette\[ray\]"):
        convert("a.pdf", ray=True)
    for line in "convert a.pdf --ray", "serve m --ray":
        assert main(line.split()) == 2 and "lorgnette[ray]" in capsys.readouterr().err


def test_nothing_imports_ray_unasked():
    modules = "lorgnette.cli.main, lorgnette.conversion, lorgnette.ray_serve"
    code = f"import sys, {modules}; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("command", [["convert", "examples/page.pdf", "--model"], ["serve"]])
def test_a_size_that_does_not_divide_is_refused_before_ray_starts(
    tiny_vlm, pytestconfig, monkeypatch, capsys, command
):
    monkeypatch.chdir(pytestconfig.rootpath)
    monkeypatch.setattr("ray.init", None)
    assert main([*command, str(tiny_vlm), "-tp", "3", "--ray"]) == 2
    assert "Choose from 1, 2, 4" in capsys.readouterr().err


def test_an_untested_ray_is_not_started_locally(tiny_vlm, pytestconfig, monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.999.0")
    monkeypatch.setattr("ray.init", None)
    with pytest.raises(InputError, match=r"this is 2\.999\.0"):
        list(convert(pytestconfig.rootpath / "examples/page.pdf", model=tiny_vlm, ray=True))
