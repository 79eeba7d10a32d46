"""Which commit holds the very sources that a receipt names?"""

from collections.abc import Iterable, Mapping

from harness.review.git import Git


def find_commit(
    git: Git, sources: Mapping[str, str], likely: Iterable[str | None], scope: str = "--all"
) -> tuple[str | None, list[str]]:
    """The commit; or else None, and those of the sources that no commit holds at all."""
    if git.problem or not sources:
        return None, sorted(sources)
    for commit in likely:
        if commit and _holds(git, commit, sources):
            return commit, []
    if scope == "HEAD" and not git.head:
        return None, sorted(sources)
    # The first commit to hold them all brings in one of them, against each of its parents.
    changes = [change for change in git.changes(sources, scope, "-m") if change.path in sources]
    digests = git.sha256(change.blob for change in changes)
    matching = [change for change in changes if digests[change.blob] == sources[change.path]]
    if never := sorted(sources.keys() - {change.path for change in matching}):
        return None, never
    candidates = dict.fromkeys(change.commit for change in matching)
    return next((commit for commit in candidates if _holds(git, commit, sources)), None), []


def _holds(git: Git, commit: str, sources: Mapping[str, str]) -> bool:
    blobs = git.tree(commit, sources)
    if not sources.keys() <= blobs.keys():
        return False
    digests = git.sha256(blobs[path] for path in sources)
    return all(digests[blobs[path]] == sha256 for path, sha256 in sources.items())
