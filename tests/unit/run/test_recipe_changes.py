from ds_train.recipe.loading import load_recipe, run_identity
from ds_train.run.recipe_changes import changes


def test_a_key_that_a_checkpoint_lacks_is_compared_with_its_default():
    usual = run_identity(load_recipe("polygon/tiny", ["optim.no_decay=[]"]))
    older = {key: value for key, value in usual.items() if key not in ("optim.no_decay", "train.skip")}
    assert changes(older, usual) == {}
    changed = usual | {"optim.no_decay": ["*.bias"], "train.skip": ["3"]}
    assert changes(older, changed) == {"optim.no_decay": ([], ["*.bias"]), "train.skip": ([], ["3"])}


def test_first_weights_may_move_but_not_be_swapped(tmp_path):
    (tmp_path / "swin.pth").touch()
    there, gone = str(tmp_path / "swin.pth"), "/another/cluster/swin.pth"
    assert changes({"weights": gone}, {"weights": there}) == {}
    for before, now in ((there, gone), (gone, str(tmp_path / "other.pth")), (gone, None)):
        assert changes({"weights": before}, {"weights": now}) == {"weights": (before, now)}
