"""How to run an adapter: as the caller says, or else as its project's params do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import evolve, field, frozen

from harness.adapters.folder import require_adapter_files
from harness.config import GENERIC, TINY, Data, Family, Runtime
from harness.config.structuring import structure, unstructure
from harness.data.tokens import TOKENIZER_FILE, has_tokenizer
from harness.errors import UsageError
from harness.evaluation.config import Evaluate
from harness.evaluation.loading import is_language_model
from harness.evaluation.scorers.interface import Job
from harness.evaluation.source import BaseSource, find_base, find_tokenizer
from harness.identity.adapter import Note, read_adapter_config, read_note
from harness.identity.base import require_base_files
from harness.identity.runtime import require_device
from harness.probe.params import Params, read_params
from harness.project.dvc_yaml import PIPELINE_FILE, Project
from harness.project.hub import fetch_snapshot
from harness.project.paths import locate
from harness.receipts.frozen import TINY_MODEL
from harness.standalone.rows import CLASSES, generates
from harness.tasks.generate import noted_data

ADAPTER = "artifacts/train/adapter"


@frozen
class Request:
    """What is None or absent here comes from the project, or has its default."""

    adapter: Path | None = None
    base: str | Path | None = None
    revision: str | None = None
    tokenizer: Path | None = None
    chat_template: Path | None = None
    chat: bool | None = None
    classes: tuple[str, ...] = ()
    base_name: str | None = None
    round_base: bool = False
    family: str = "auto"
    runtime: Mapping[str, Any] = field(factory=dict)
    evaluate: Mapping[str, Any] = field(factory=dict)


@frozen
class Config:
    runtime: Runtime
    evaluate: Evaluate
    use: str
    """As `kernels.use`."""
    classes: tuple[str, ...] = field(validator=CLASSES)
    base_name: str | None
    round_base: bool
    family: Family
    chat: bool | None


@frozen
class Setup:
    job: Job
    config: Config
    base: BaseSource
    data: Data
    """The columns that its files have, unless the caller names others."""
    plan: Path | None
    trained_on: list[Path]
    """The project's own data files."""


def set_up(request: Request) -> Setup:
    project = _find_project(request.adapter)
    adapter = request.adapter or _own_adapter(project)
    require_adapter_files(adapter)
    note, params = read_note(adapter), read_params(project) if project else Params()
    root = project.root if project else Path()
    is_projects = bool(project) and _has_projects_base(request, adapter, note, params)
    if is_projects and params.model.remote_code and root.resolve() != Project.find().root:
        raise UsageError(f"this base runs code of its own, which only {root} allows: work in there")
    base = _projects_base(root, params) if is_projects else _named_base(request, adapter)
    require_base_files(base.folder)
    config = _config(request, params, round_base=is_projects and params.model.round_to_bf16)
    require_device(config.runtime.device)
    data = _usual_data(request, adapter, note, params.data if project and note.base else None)

    # An adapter from an older release has neither its tokenizer nor its template in its folder.
    tokenizer, template = request.tokenizer, request.chat_template
    if is_projects and not has_tokenizer(adapter):
        if params.model.base == TINY:
            tokenizer = tokenizer or root / "artifacts/data" / TOKENIZER_FILE
        if data.chat_template:
            template = template or locate(data.chat_template, root)
    job = Job(
        base.folder,
        adapter,
        find_tokenizer(base.folder, adapter, tokenizer),
        (),
        config.evaluate,
        config.runtime.device,
        task=data.task,
        use=config.use,
        classes=config.classes,
        base_name=config.base_name,
        round_base=config.round_base,
        remote_code=is_projects and params.model.remote_code,
        generic=config.family == GENERIC,
        source=None if is_projects else base,
        chat_template=template,
        chat=config.chat,
    )
    plan = params.kernels.plan if config.runtime.device == params.runtime.device else None
    splits = (params.data.train, params.data.validation, params.data.test)
    files = [locate(name, root) for name in splits if project and isinstance(name, str)]
    return Setup(job, config, base, data, locate(plan, root) if plan else None, files)


def _find_project(adapter: Path | None) -> Project | None:
    """The one that the adapter lies in, or else the one that we are in."""
    above = adapter.absolute().parents if adapter else ()
    projects = [Project(folder) for folder in above if (folder / PIPELINE_FILE).is_file()]
    for project in (*projects[:1], Project.find()):
        if any(ADAPTER in stage.outs for stage in project.stages.values()):
            return project
    return None


def _own_adapter(project: Project | None) -> Path:
    if project is None:
        raise UsageError("this is no project of `harness init`, so name an adapter with --adapter")
    if not (project.root / ADAPTER).is_dir():
        raise UsageError(f"there is no {ADAPTER} yet: run `dvc repro` or `dvc pull`")
    return project.root / ADAPTER


def _has_projects_base(request: Request, adapter: Path, note: Note, params: Params) -> bool:
    """Loading holds it to the digests in the note, so a wrong guess is refused."""
    if request.base is not None or request.revision is not None or not note.base:
        return False
    config, model = read_adapter_config(adapter), params.model
    named = config.get("base_model_name_or_path"), config.get("revision")
    return not named[1] or named == (model.base, model.revision)


def _projects_base(root: Path, params: Params) -> BaseSource:
    model = params.model
    if model.revision:
        return BaseSource(fetch_snapshot(model, model.revision), model.base, Path(model.revision))
    folder = root / TINY_MODEL if model.base == TINY else locate(model.base, root)
    if not folder.is_dir():
        raise UsageError(f"the base, {folder}, is absent: run `dvc pull`, or give --base")
    return BaseSource(folder, TINY if model.base == TINY else folder.resolve().name)


def _named_base(request: Request, adapter: Path) -> BaseSource:
    if request.base is not None:
        return find_base(request.base, request.revision, adapter)
    advice = "give its base with --base, or base= in Python"
    if not (name := read_adapter_config(adapter).get("base_model_name_or_path")):
        raise UsageError(f"the adapter names no base on the hub: {advice}")
    try:
        return find_base(str(name), request.revision, adapter)
    except UsageError as error:
        cause = str(error).removeprefix("--base: ")
        raise UsageError(f"the adapter names {name}, so {advice} ({cause})") from error


def _config(request: Request, params: Params, *, round_base: bool) -> Config:
    def given(values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None}

    runtime = unstructure(params.runtime) | given(request.runtime)
    settings, use = evolve(params.evaluate, metrics=(), extra_tokens=None), params.kernels.use
    if runtime["device"] != params.runtime.device:
        settings, use = evolve(settings, delta="torch", graphs=False), "torch"
    values = {
        "runtime": runtime,
        "evaluate": unstructure(settings) | given(request.evaluate),
        "use": use,
        "classes": list(request.classes),
        "base_name": request.base_name,
        "round_base": request.round_base or round_base,
        "family": request.family,
        "chat": request.chat,
    }
    return structure(values, Config)


def _usual_data(request: Request, adapter: Path, note: Note, projects: Data | None) -> Data:
    """A language model from elsewhere generates, unless it is given classes to choose from."""
    is_asked = request.chat_template or request.chat is not None
    is_asked = bool(is_asked or request.evaluate.get("max_new_tokens"))
    is_default = not (note.labels or request.classes) and is_language_model(
        read_adapter_config(adapter)
    )
    if generates(note, asked=is_asked or is_default, classes=bool(request.classes)):
        own = noted_data(note, chat=request.chat is not False)
    else:
        own = Data(train="unknown", test="unknown", text="text")
    is_same_kind = projects and (projects.task, projects.is_chat) == (own.task, own.is_chat)
    return projects if projects and is_same_kind else own
