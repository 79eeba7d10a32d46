"""Which commit holds the very sources that a receipt names?"""

from collections.abc import Iterable, Mapping

from harness.project.dvc_yaml import is_within
from harness.review.storage.git import Git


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
    submodules = git.holding(sources)
    own = {path for path in sources if not is_within(path, submodules)}
    # The first commit to hold them all brings in one of them, against each of its parents.
    changes = git.changes([*own, *submodules], scope, "-m")
    moved = [change.commit for change in changes if change.path in submodules]
    edits = [change for change in changes if change.path in own]
    digests = git.sha256(edit.blob for edit in edits)
    matching = [edit for edit in edits if digests[edit.blob] == sources[edit.path]]
    never = own - {edit.path for edit in matching}
    candidates = {} if never else dict.fromkeys([*(edit.commit for edit in matching), *moved])
    if commit := next((commit for commit in candidates if _holds(git, commit, sources)), None):
        return commit, []
    for path in sources.keys() - own:
        if not any(_holds(git, commit, {path: sources[path]}) for commit in moved):
            never.add(path)
    return None, sorted(never)


def _holds(git: Git, commit: str, sources: Mapping[str, str]) -> bool:
    blobs = git.tree(commit, sources)
    if not sources.keys() <= blobs.keys():
        return False
    digests = git.sha256(blobs[path] for path in sources)
    return all(digests[blobs[path]] == sha256 for path, sha256 in sources.items())
