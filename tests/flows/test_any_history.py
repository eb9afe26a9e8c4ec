"""After any sequence of user actions, the store's rows match the files, and no source is changed."""

import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from xxhash import xxh3_128_hexdigest

import commonsight
from commonsight.errors import UsageError
from tests.support.samples import write_files

indices = st.integers(0, 99)
subdirectories = st.sampled_from("ab")
spellings = st.sampled_from(["{}", "./{}/", "{working_directory}/{}", "link", "{}/*/*.jpg", "{}/a/.."])


class Project(RuleBasedStateMachine):
    """The working directory holds a store, `out`, and an image directory with the subdirectories a and b.

    `files` and `rows` are the expected contents of the directory and the store, by relative path.
    """

    def __init__(self, start, image_contents, client, parent_directory):
        super().__init__()
        self.image_contents = image_contents
        self.client = client
        self.parent_directory = parent_directory
        self.numbers = count()
        os.chdir(shutil.copytree(start, parent_directory / "project"))
        self.directory = Path("photos")
        self.files = self.read_files()
        self.rows = dict(self.files)

    def read_files(self):
        return {
            str(file.relative_to(self.directory)): file.read_bytes()
            for file in self.directory.glob("?/*.jpg")
        }

    def choose_removable_file(self, index):
        """Return a file to remove. Most initial files stay, so that a moved directory is recognised."""
        names = sorted(name for name in self.files if "kept" not in name)
        return names[index % len(names)] if names else None

    @rule(subdirectory=subdirectories, index=indices)
    def add(self, subdirectory, index):
        name = f"{subdirectory}/{next(self.numbers)}.jpg"
        self.files[name] = self.image_contents[index % len(self.image_contents)]
        write_files(self.directory, {name: self.files[name]})

    @rule(index=indices)
    def delete(self, index):
        if name := self.choose_removable_file(index):
            (self.directory / name).unlink()
            del self.files[name]

    @rule(index=indices, subdirectory=subdirectories)
    def rename_file(self, index, subdirectory):
        if name := self.choose_removable_file(index):
            new = f"{subdirectory}/{next(self.numbers)}.jpg"
            (self.directory / name).rename(self.directory / new)
            self.files[new] = self.files.pop(name)

    @rule()
    def rename_directory(self):
        self.directory = self.directory.rename(f"photos-{next(self.numbers)}")
        self.check()

    @rule(transfer=st.sampled_from([shutil.move, shutil.copytree]), deeper=st.booleans())
    def move_project(self, transfer, deeper):
        new = self.parent_directory / ("deeper" * deeper) / f"project-{next(self.numbers)}"
        new.parent.mkdir(exist_ok=True)
        transfer(Path.cwd(), new)
        os.chdir(new)
        self.check()

    @rule(spelling=spellings, subdirectory_name=st.sampled_from(["", "", "a", "b"]))
    def discover(self, spelling, subdirectory_name):
        Path("link").symlink_to(self.directory)
        source = spelling.format(self.directory, working_directory=Path.cwd())
        source = (
            source.replace("/*/", f"/{subdirectory_name or '*'}/")
            if "*" in source
            else f"{source}/{subdirectory_name}"
        )
        stored_contents = set(self.rows.values())
        changes = commonsight.discover(source, "out", client=self.client).changes
        Path("link").unlink()
        self.rows = {name: data for name, data in self.rows.items() if not name.startswith(subdirectory_name)}
        self.rows |= {name: data for name, data in self.files.items() if name.startswith(subdirectory_name)}
        assert changes.described == len(set(self.rows.values()) - stored_contents)
        self.check()

    @precondition(lambda self: any("kept" not in name for name in self.rows))
    @rule(index=indices)
    def forget(self, index):
        names = sorted(name for name in self.rows if "kept" not in name)
        name = names[index % len(names)]
        snapshot = commonsight.forget("out", self.directory / name, client=self.client).snapshot
        del self.rows[name]
        assert sum(len(snapshot.read_vectors(shard)) for shard in snapshot.shards) == len(
            set(self.rows.values())
        )
        self.check()

    @rule(
        format=st.sampled_from(["coco", "folders", "yolo"]),
        images=st.sampled_from(["link", "copy"]),
        out=st.sampled_from(["set", ".", "out"]),
    )
    def export(self, format, images, out):
        if out == "out":
            with pytest.raises(UsageError, match="would mix with the files of the store"):
                commonsight.export("out", format, out, images=images, overwrite=True)
        else:
            exported = commonsight.export("out", format, out, images=images, overwrite=True)
            assert len(exported.skipped) <= len(self.rows.keys() - self.files.keys())
        self.check()

    def check(self):
        assert self.read_files() == self.files
        images = commonsight.open("out").snapshot.images
        expected = [
            (str(self.directory.resolve() / name), xxh3_128_hexdigest(data))
            for name, data in self.rows.items()
        ]
        assert sorted(zip(images["locator"], images["digest"], strict=True)) == sorted(expected)
        assert images["path"].is_unique


@pytest.mark.slow
def test_the_rows_always_match_the_files(collection, client, tmp_path, tmp_path_factory, monkeypatch):
    image_contents = [file.read_bytes() for file in sorted(collection.glob("0-00?.jpg"))]
    names = [
        f"photos/{subdirectory}/{name}.jpg"
        for name in ("kept", "kept-2", "kept-3", "x")
        for subdirectory in "ab"
    ]
    write_files(tmp_path, dict(zip(names, image_contents, strict=False)))
    monkeypatch.chdir(tmp_path)
    commonsight.discover("photos", "out", client=client, features="fake")

    @seed(0)
    def create_machine():
        return Project(tmp_path, image_contents, client, tmp_path_factory.mktemp("history"))

    quick_settings = settings(
        max_examples=5,
        stateful_step_count=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(create_machine, settings=quick_settings)
