import subprocess

from harness.review.storage.git import Git


def test_a_committed_folder_does_not_pass_for_the_repository(tmp_path):
    """Its config would be the author's, and could name a command."""
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "plain").mkdir()
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "disguised"], check=True)
    assert Git(tmp_path / "plain").problem is None
    assert "safe.bareRepository" in Git(tmp_path / "disguised").problem
