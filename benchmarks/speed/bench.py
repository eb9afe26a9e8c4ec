"""The state that the speed benchmarks share: the data, and a directory for generated inputs and stores."""

import shutil
from pathlib import Path

from benchmarks.speed.composing import compose_images, enlarge_images
from benchmarks.speed.measuring import Measurement, measure_cli, print_measurement


class Benchmark:
    def __init__(
        self, data_directory: Path, work_directory: Path, max_image_count: int, repeat_count: int
    ) -> None:
        self.data_directory = data_directory
        self.work_directory = work_directory
        self.max_image_count = max_image_count
        self.repeat_count = repeat_count
        self.images = data_directory / "caltech101" / "images"
        self.files = sorted(self.images.iterdir())

    def discover(
        self, label: str, name: str, count: int, *arguments: object, **options: object
    ) -> Measurement:
        """Time `discover` into a new store called `name`, and print the time per image for `count` images."""
        shutil.rmtree(self.work_directory / name, ignore_errors=True)
        return print_measurement(
            label,
            measure_cli("discover", *arguments, "--store", self.work_directory / name, **options),
            count,
        )

    def ensure_store(self) -> Path:
        if not (self.work_directory / "main").exists():
            measure_cli("discover", self.images, "--store", self.work_directory / "main")
        return self.work_directory / "main"

    def ensure_photographs(self) -> Path:
        return enlarge_images(self.files, self.work_directory / "photographs")

    def ensure_composed_images(self, images: int) -> list[Path]:
        return compose_images(self.data_directory, self.work_directory / "composed", images)
