from specpriv_jax.common.files import cache_dir
from specpriv_jax.pipeline.layout import RunFolder


def mode(path):
    return path.stat().st_mode & 0o777


def test_the_caches_folders_become_private_and_the_users_own_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPRIV_CACHE", str(tmp_path))
    for folder in (tmp_path, tmp_path / "features", tmp_path / "mine"):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o775)
    assert mode(cache_dir("decoded")) == mode(tmp_path / "features") == 0o700
    assert mode(tmp_path) == mode(tmp_path / "mine") == 0o775


def test_a_run_is_private_and_becomes_so_when_it_is_written(trained, run_copy):
    run_copy.chmod(0o755)
    with RunFolder(run_copy).locked():
        assert mode(run_copy) == mode(trained) == 0o700
