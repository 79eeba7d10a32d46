"""Log each file of code that this process runs, unless it is an installed package's.

A run puts this folder on its children's PYTHONPATH, so every Python that it starts imports this
first. That interpreter may be old, and have none of our packages.
"""
# Importing pathlib would slow each start.
# ruff: noqa: PTH100, PTH112, PTH116, PTH118, PTH120, PTH123

import os
import sys

_OWN_FOLDER = os.path.dirname(os.path.abspath(__file__))
_INSTALLATIONS = tuple(os.path.realpath(path) + os.sep for path in (sys.prefix, sys.base_prefix))
_seen = {__file__}
_settings: "dict[str, str]" = {}


def start() -> None:
    folder = os.environ.get("HARNESS_CODE_LOG", "")
    if os.path.isdir(folder) and not _settings:  # not on another host, nor after the run has ended
        _settings["log"] = os.path.join(folder, str(os.getpid()))
        _settings["project"] = os.environ.get("HARNESS_PROJECT", "") + os.sep
        open(_settings["log"], "ab").close()
        sys.addaudithook(_observe)


def _observe(event: str, arguments: "tuple[object, ...]") -> None:
    if event == "exec":
        _note(getattr(arguments[0], "co_filename", None))
    elif event == "import":  # it names a file only for an extension module
        _note(arguments[1])


def _note(name: object) -> None:
    if not isinstance(name, str) or name in _seen or "site-packages" in name:
        return
    _seen.add(name)
    try:
        folder, last = os.path.split(os.path.abspath(name))
        path = os.path.join(os.path.realpath(folder), last)
        # A project may itself lie in an installation's folder, as under /usr/src.
        project = _settings["project"]
        for installation in _INSTALLATIONS:
            inside = path.startswith(project) and project.startswith(installation)
            if path.startswith(installation) and not inside:
                return
        entry = b"%d %s\0" % (os.stat(path).st_ctime_ns, os.fsencode(path))
        with open(_settings["log"], "ab") as log:
            log.write(entry)
    except (OSError, ValueError):  # it is no file, as "<string>"; or the run has ended
        return


def _import_the_one_that_we_hide() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _OWN_FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    start()
    _import_the_one_that_we_hide()
