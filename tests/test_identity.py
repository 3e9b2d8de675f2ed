from ds_train.identity import changes


def test_first_weights_may_move_but_not_be_swapped(tmp_path):
    (tmp_path / "swin.pth").touch()
    there, gone = str(tmp_path / "swin.pth"), "/another/cluster/swin.pth"
    assert changes({"weights": gone}, {"weights": there}) == {}
    for before, now in ((there, gone), (gone, str(tmp_path / "other.pth")), (gone, None)):
        assert changes({"weights": before}, {"weights": now}) == {"weights": (before, now)}
