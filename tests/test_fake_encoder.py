"""The fake encoder gives the results that other tests rely on."""

import commonsight


def test_fake_features_separate_the_kinds_and_the_junk(fake_store, collection):
    result = commonsight.open(fake_store)
    metrics = result.evaluate(collection.parent / "truth.csv")
    assert result.categories["images"].tolist() == [16, 16, 16]
    assert (result.counts["off_topic"], result.counts["duplicate"]) == (4, 1)
    assert (metrics["accuracy"], metrics["corloc"]) == (100, 100)
