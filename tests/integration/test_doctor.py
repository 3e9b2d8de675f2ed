from ds_train.distributed.launch import free_port
from tests.integration.launch.test_launchers import node
from tests.support.helpers import at_most, need_ranks
from tests.support.jobs import Started, recipe_file
from tests.support.ranks import on_ranks
from tests.support.toy_config import toy_recipe


def test_ranks_that_see_the_same_pass(clips, tmp_path):
    on_ranks(at_most(2), "ds_train", "doctor", recipe_file(toy_recipe(clips, tmp_path / "run")))
    assert [path.suffix for path in tmp_path.iterdir()] == [".yaml"]


def test_nodes_with_other_data_and_another_folder_fail(clips, tmp_path):
    need_ranks(2)
    port, arguments = free_port(), ["doctor", recipe_file(toy_recipe(clips, tmp_path / "run"))]
    others = [f"data.train={clips / 'val'}", f"run.dir={tmp_path / 'other'}"]
    with node(0, 2, port, *arguments) as first, node(1, 2, port, *arguments, *others) as second:
        assert (first.wait(), second.wait()) == (1, 1)
        failed = [line[8:23].strip() for line in first.output.splitlines() if line.startswith("FAILED")]
        assert failed == ["same data", "same run.dir"] and "FAILED" not in second.output


def test_a_node_that_never_comes_is_reported():
    place = ["--nodes=2", "--node-rank=0", f"--master=127.0.0.1:{free_port()}"]
    with Started("ds-train", *place, "doctor", "--timeout=2") as job:
        assert job.wait() == 1 and "in 2 s. Missing: node 1" in job.output
        assert "NCCL_SOCKET_IFNAME" in job.output
