"""The folder for temporary files, when someone else removes or replaces it."""

import shutil
import subprocess
import tempfile

import pytest

from lorgnette.process.scratch import ScratchFolder


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    scratch = ScratchFolder()
    yield scratch
    scratch.remove()


def test_it_returns_as_a_private_folder_until_it_is_removed(scratch):
    scratch.path.rmdir()
    assert scratch.ensure().stat().st_mode & 0o777 == 0o700
    scratch.remove()
    assert not scratch.ensure().exists()


def test_a_link_in_its_place_is_not_followed(scratch, tmp_path):
    scratch.path.rmdir()
    scratch.path.symlink_to(tmp_path)
    with pytest.raises(OSError, match=scratch.path.name):
        scratch.ensure()


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_systemd_leaves_it_alone(scratch, tmp_path):
    (scratch.path / "ours").touch()
    (tmp_path / "other").touch()
    rule = f"e {tmp_path} - - - 0\n"  # This cleans that one folder, at any age.
    subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=rule, text=True, check=True)
    assert [path.name for path in tmp_path.rglob("*")] == [scratch.path.name, "ours"]
