"""An image whose only box was deleted has no box, whatever other box edits the store has."""

import pytest

import commonsight
from commonsight.corrections.log import Box, Edit, append_edit
from commonsight.storage.schema import BOX_COLUMNS


@pytest.mark.parametrize("has_other_edit", [False, True])
def test_a_store_opens_exports_and_updates(has_other_edit, fake_store_copy, collection, client, tmp_path):
    snapshot = commonsight.open(fake_store_copy).snapshot
    emptied, redrawn = snapshot.images.query("rank == 1").head(2).itertuples()
    append_edit(snapshot.store, Edit("Delete a box", boxes={emptied.digest: []}))
    if has_other_edit:
        box = Box(1, 2, 30, 40, int(redrawn.category))
        append_edit(snapshot.store, Edit("Draw a box", boxes={redrawn.digest: [box]}))

    before_run = commonsight.open(fake_store_copy)
    tables = [(before_run.images, before_run.objects)]
    assert before_run.export("coco", tmp_path / "coco.json", client=client).images > 0
    after_run = commonsight.discover(collection, fake_store_copy, client=client)
    for images, objects in [*tables, (after_run.images, after_run.objects)]:
        boxes = images.set_index("path")[BOX_COLUMNS]
        assert boxes.loc[emptied.path].isna().all()
        assert emptied.path not in set(objects["path"])
        assert (boxes.loc[redrawn.path].tolist() == [1, 2, 30, 40]) == has_other_edit
