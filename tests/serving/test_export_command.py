"""`harness export` and its stage in a real project: the score, the receipt and the lineage."""

import json
import shutil

import pytest

from harness.identity.artifacts import digest_bytes
from harness.project.layout import PREDICTIONS
from tests.pipeline.driving import out_of_date, run, set_params
from tests.serving.conftest import MODEL

pytestmark = pytest.mark.xdist_group("served")


def export(project, *flags):
    return run(project.root, "harness", "export", *flags)


def written(path):
    rows = map(json.loads, path.read_text().splitlines())
    return {row["id"]: row["predicted"]["completion"] for row in rows}


def audited(project, target):
    done = project.harness("audit", target, "--json")
    assert done.code == 0, done
    return done.json["traces"]


def test_the_stage_scores_its_own_files_and_reruns_alone(project):
    receipt, (native,) = (
        project.receipt("export"),
        project.receipt("evaluate").scoring.heads.values(),
    )
    (own,), check = receipt.scoring.heads.values(), receipt.export_check
    assert own.perplexity == pytest.approx(native.perplexity, rel=0.01) != native.base_perplexity
    assert own.perplexity != native.perplexity
    ours, theirs = written(project / PREDICTIONS), written(project / receipt.scoring.predictions)
    assert check.flipped.ids == [row for row in ours if ours[row] != theirs[row]]
    assert 0 < check.divergence < check.bound
    assert check.folder == digest_bytes(project / MODEL)
    assert (project.verify().code, out_of_date(project.root)) == (0, set())
    set_params(project.root, export={"quantize": "q8_0"})
    assert out_of_date(project.root) == {"export"}


def test_a_renamed_gguf_leads_to_its_lineage_and_its_own_score(project, tmp_path):
    done = export(project, "--format=gguf", "--quantize=q8_0", "-o", tmp_path / "out")
    assert done.returncode == 0, done.stdout
    renamed = shutil.move(tmp_path / "out/model.gguf", tmp_path / "final-v2.bin")
    (trace,), (native,) = audited(project, renamed), audited(project, "receipts/evaluate.json")
    assert trace["scores"] == project.receipt("export-gguf-q8_0").results["scores"]
    assert "llama-quantize" in trace["export_check"]["consumer"]
    for key in ("adapter", "gates", "gate_ids"):
        assert trace[key] == native[key], key
    assert trace["gate_ids"]
    assert "data.train" in trace["data"]
    assert trace["data"].items() <= native["data"].items()
    perplexity = native["scores"]["completion"]["perplexity"]
    assert str(perplexity) not in project.harness("audit", renamed, "--json").out
    with renamed.open("ab") as file:
        file.write(b"\0")
    assert project.harness("audit", renamed).code == 1


def test_a_peft_export_has_the_adapters_tensors_and_still_not_its_score(project):
    done = export(project, "--format=peft", "-o", "out")
    assert done.returncode == 0, done.stdout
    assert project.verify().code == 0
    shutil.copyfile(project / "out/adapter_model.safetensors", project / "x.safetensors")
    for target in ("out", "x.safetensors"):
        assert [trace["stage"] for trace in audited(project, target)] == ["export-peft"]
    assert audited(project, "artifacts/train/adapter")[0]["stage"] == "train"
    project.edit("out/chat_template.jinja", "<turn>a", "<turn>b")
    assert project.verify().code == project.harness("audit", "out").code == 1


def test_an_export_that_loses_too_much_fails_and_no_server_is_held_to_it(project, right):
    before = digest_bytes(shutil.copytree(project / MODEL, project / "out"))
    done = export(project, "--format=gguf", "--quantize=q4_k_m", "--max-drop=0", "-o", "out")
    assert (done.returncode, "export.max_drop allows 0.0%" in done.stdout) == (1, True)
    assert project.receipt("export-gguf-q4_k_m").verdict == "fail"
    assert digest_bytes(project / "out") == before
    assert project.harness("check-server", right, "--export=export-gguf-q4_k_m").code == 2


def test_the_base_file_alone_has_no_score(project):
    done = project.harness("audit", f"{MODEL}/base.gguf")
    assert (done.code, "holds none of the adapter" in done.out, "%" in done.out) == (1, True, False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--format=onnx", "-o", "out"], "export.format"),
        (["--format=merged", "--quantize=q8_0", "-o", "out"], "only GGUF is quantized"),
        (["--name=train", "-o", "out"], "give another --name"),
        (["-o", "artifacts/train/adapter"], "overlaps the receipts or a stage's outputs"),
        (["-o", "."], "overlaps the receipts or a stage's outputs"),
    ],
)
def test_a_bad_request_changes_nothing(project, flags, cause):
    done = project.harness("export", *flags)
    assert (done.code, cause in done.err, project.git("status", "--short")) == (2, True, ""), done
