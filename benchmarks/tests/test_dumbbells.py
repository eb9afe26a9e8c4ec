import pytest

import commonsight
from benchmarks.papers import dumbbells


@pytest.mark.slow
def test_reward_model_beats_plsa_when_only_geometry_identifies_the_object(tmp_path, client):
    patches = dumbbells.write_collection(tmp_path / "images", dumbbells.Scene(), 50, seed=1)
    reward, plsa = (
        dumbbells.measure_accuracies(
            commonsight.discover(
                tmp_path / "images",
                tmp_path / "store",
                client=client,
                features="sift",
                model=model,
                categories=1,
            ),
            patches,
        )
        for model in ("reward", "plsa")
    )
    assert reward[0] == 100
    assert reward[1] >= 96
    assert plsa[0] <= 70
    assert plsa[1] <= 60
