import subprocess

from ds_train.distributed import supervisor


def test_rank_zero_may_finish_writing_long_after_the_others(monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "_EXIT_SECONDS", 0)
    result = tmp_path / "result"
    ranks = [subprocess.Popen(["sh", "-c", 'sleep 0.5; touch "$0"', result]), subprocess.Popen(["true"])]
    assert supervisor._wait(ranks, first=0) == 0 and result.exists()
