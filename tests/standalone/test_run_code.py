"""The code of a wrapped program is recorded, or is said not to be."""

import os
import py_compile

import pytest

TRAIN = "#!/usr/bin/env python\nimport pkg.util\nopen('out', 'w').write(pkg.util.TEXT)\n"
PACKAGE = {"pkg/__init__.py", "pkg/util.py"}


@pytest.fixture
def project(bare, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name in ("pkg/train.py", "train", "t.py"):
        bare.write(name, TRAIN)
    bare.write("job", "#!/bin/sh\npython t.py\n")
    bare.write("pkg/__init__.py", "")
    bare.write("pkg/util.py", "TEXT = 'A'\n")
    bare.write("pkg/unused.py", "")
    for name in ("train", "job"):
        (bare / name).chmod(0o755)
    return bare


def run(project, *command):
    return project.harness("run", "--", *command)


@pytest.mark.parametrize(
    ("command", "scripts"),
    [
        (["python", "-m", "pkg.train"], {"pkg/train.py"}),
        (["./train"], {"train"}),
        (["bash", "-c", "python t.py"], {"t.py"}),
        (["bash", "-c", "true && ./job"], {"job", "t.py"}),
        (["sh", "job"], {"job", "t.py"}),
        (["env", "PYTHONPATH=.", "python", "pkg/train.py"], {"pkg/train.py"}),
        (["python", "-c", "import runpy; runpy.run_path('t.py')"], {"t.py"}),
    ],
    ids=lambda value: " ".join(sorted(value) if isinstance(value, set) else value),
)
def test_the_modules_that_ran_are_sources(project, command, scripts):
    done = run(project, *command)
    inputs = project.receipt("run").inputs
    assert (done.code, done.err, inputs.sources.keys()) == (0, "", PACKAGE | scripts)
    assert (inputs.declaration["imports"], project.verify().code) == ("observed", 0)
    project.edit("pkg/util.py", "A", "B")
    assert project.verify().found() == {("source", "pkg/util.py")}


@pytest.mark.parametrize(
    ("command", "kind", "words"),
    [
        (["python", "-c", "import json"], "no-sources", "no source was recorded"),
        (["python", "-E", "t.py"], "unobserved", "were not all seen"),
        (["sh", "-c", "cd ..; python elsewhere.py"], "unrecorded-code", "<outside>/elsewhere.py"),
    ],
)
def test_code_that_is_not_recorded_is_spoken_of(project, command, kind, words):
    project.write("../elsewhere.py", "")
    assert words in run(project, *command).err
    assert kind in {remark["kind"] for remark in project.verify().json["remarks"]}
    assert words in project.harness("audit", "receipts/run.json").out


def test_a_module_that_git_ignores_is_an_artifact_unless_the_run_made_it(project):
    project.git("init", "-q")
    project.write(".gitignore", "/pkg/\n/made.py\n")
    run(project, "python", "-c", "open('made.py', 'w').close(); import made, pkg.util")
    receipt = project.receipt("run")
    assert (receipt.inputs.artifacts.keys(), receipt.omitted) == (PACKAGE, {"code": ["made.py"]})


def test_a_module_that_is_edited_after_its_import_leaves_no_receipt(project):
    done = run(project, "sh", "-c", "python t.py; echo '# edited' >>pkg/util.py")
    assert (done.code, "pkg/util.py changed while it ran" in done.err) == (1, True)
    assert not (project / "receipts/run.json").exists()


def test_bytecode_that_hides_an_edit_leaves_no_receipt(project):
    util = project / "pkg/util.py"
    py_compile.compile(util, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    stat = util.stat()
    project.edit("pkg/util.py", "A", "B")
    os.utime(util, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "outdated bytecode for pkg/util.py" in run(project, "python", "t.py").err
    assert (run(project, "python", "t.py").code, (project / "out").read_text()) == (0, "B")


def test_the_childs_own_sitecustomize_and_path_are_as_without_us(project, monkeypatch):
    project.write("site/sitecustomize.py", "MARK = 'theirs'\n")
    monkeypatch.setenv("PYTHONPATH", str(project / "site"))
    show = "import sys, sitecustomize as s; open('out', 'w').write(repr([s.MARK, sys.path]))"
    project.call("python", "-c", show)
    plain = (project / "out").read_text()
    (project / "out").unlink()
    assert (run(project, "python", "-c", show).code, (project / "out").read_text()) == (0, plain)
    assert list(project.receipt("run").inputs.sources) == ["site/sitecustomize.py"]


def test_under_dvc_it_prints_the_deps_to_add(project, monkeypatch):
    outs = "[{receipts/job.json: {cache: false, persist: true}}]"
    project.write("dvc.yaml", f"stages: {{job: {{cmd: x, deps: [t.py], outs: {outs}}}}}")
    monkeypatch.setenv("DVC_STAGE", "job")
    assert "      - pkg/__init__.py\n      - pkg/util.py\n" in run(project, "python", "t.py").err
    project.edit("dvc.yaml", "[t.py]", "[t.py, pkg]")
    assert run(project, "python", "t.py").err == ""


def test_a_stage_names_a_module_from_outside_the_project(toy, tmp_path):
    toy.write("../library/helper.py", "")
    toy.edit("code/data.py", "import harness", "import helper\nimport harness")
    environment = os.environ | {"DVC_STAGE": "data", "PYTHONPATH": str(tmp_path / "library")}
    assert (
        "not among its sources: 'helper'" in toy.call("python", "code/data.py", env=environment).err
    )
    assert (toy.receipt("data").omitted, toy.receipt("gate").omitted) == ({"code": ["helper"]}, {})


@pytest.mark.parametrize(
    ("setting", "imports"),
    [("export PYTHONPATH=.", "unchecked"), ("export PYTHONPATH=.:$PYTHONPATH", "observed")],
)
def test_one_python_that_reports_does_not_vouch_for_another(project, setting, imports):
    project.edit("job", "python t.py", f"python -c pass; {setting}; python t.py\n# ./train")
    run(project, "./job")
    inputs = project.receipt("run").inputs
    assert (inputs.declaration["imports"], inputs.sources.keys() - PACKAGE) == (
        imports,
        {"job", "t.py"},
    )


def test_a_committed_module_is_a_source_whatever_git_would_ignore(project):
    project.git("init", "-q")
    project.commit()
    project.write(".gitignore", "pkg/\n")
    run(project, "python", "t.py")
    assert project.receipt("run").inputs.sources.keys() > PACKAGE


def test_the_deps_to_add_are_spelt_from_the_stages_own_folder(project, monkeypatch):
    outs = "[{../receipts/job.json: {cache: false, persist: true}}]"
    project.write("../common.py", "")
    deps = "[train.py, ../../common.py]"
    project.write("dvc.yaml", f"stages: {{job: {{cmd: x, wdir: pkg, deps: {deps}, outs: {outs}}}}}")
    monkeypatch.setenv("DVC_STAGE", "job")
    said = run(project, "sh", "-c", "python -m pkg.train; python ../common.py").err
    assert said.endswith("deps of job:\n      - __init__.py\n      - util.py\n")


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run([sys.executable, 'code/worker.py'])",
        "multiprocessing.get_context('fork').Pool(1).apply(exec, ['import worker'])",
    ],
    ids=["subprocess", "fork"],
)
def test_what_a_stages_workers_import_is_recorded(toy, start):
    toy.write("code/worker.py", "")
    toy.edit("code/gate.py", "import harness", "import harness, multiprocessing, subprocess, sys")
    toy.edit("code/gate.py", "    error =", f"    {start}\n    error =")
    done = toy.call("python", "code/gate.py", env=os.environ | {"DVC_STAGE": "gate"})
    assert done.err.endswith("deps of gate:\n      - code/worker.py\n")
    toy.write("code/worker.py", "# edited")
    assert ("source", "code/worker.py") in toy.verify().found()


@pytest.mark.parametrize(
    ("folder", "named"),
    [(".triton/cache", []), ("torchinductor_me", []), ("kernels", []), ("library", ["compiled"])],
)
def test_what_triton_and_inductor_compile_is_not_the_users_code(toy, tmp_path, folder, named):
    toy.write(f"../{folder}/compiled.py", "")
    toy.edit("code/data.py", "import harness", "import compiled\nimport harness")
    variables = {"PYTHONPATH": tmp_path / folder, "TRITON_CACHE_DIR": tmp_path / "kernels"}
    toy.call("python", "code/data.py", env=os.environ | variables | {"DVC_STAGE": "data"})
    assert toy.receipt("data").omitted.get("code", []) == named
