"""What `harness bundle` writes, what it refuses, and that other people's tools take it."""

import getpass
import json
import sys

import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from huggingface_hub import ModelCard

from harness.identity.files import digest_file
from tests.publish.bundles import contents, read_rows, write_keys
from tests.release.surface import restore
from tests.toy.project import Scratch

pytestmark = pytest.mark.xdist_group("publish")


def bundle(project, *flags, to="../out"):
    return project.harness("bundle", "--allow-missing", "-o", to, *flags)


def test_the_card_and_the_bom_load_in_their_own_libraries(here, project):
    score = project.receipt("evaluate").scoring.scores["ending"]
    first = ModelCard.load(here / "bundle/README.md").data.eval_results[0]
    assert (first.dataset_split, first.metric_type) == ("test", "accuracy")
    assert first.metric_value == score.accuracy == 0.809524
    text, strict = (
        (here / "bundle/bom.cdx.json").read_text(),
        JsonStrictValidator(SchemaVersion.V1_7),
    )
    assert strict.validate_str(text) is None
    assert strict.validate_str(text.replace('"slice"', '"part"')) is not None
    bom = json.loads(text)
    names = {component["name"] for component in bom["components"]}
    assert names >= {"base", "train rows", "test rows", "torch", "flash-linear-attention"}
    card = bom["metadata"]["component"]["modelCard"]
    assert card["quantitativeAnalysis"]["performanceMetrics"][0]["value"] == "0.809524"


def test_model_signing_takes_the_signature_until_a_file_changes(here):
    def verify():
        flags = "--signature", "bundle/model.sig", "--public_key", "owner.pub"
        command = sys.executable, "-m", "model_signing", "verify", "key", "bundle", *flags
        return here.call(*command, check=False).code

    here.write("bundle/.cache/huggingface/download/README.md.metadata", "")
    assert verify() == 0
    here.write("bundle/report.html", "")
    assert verify() == 1


def test_the_same_chain_gives_the_same_bytes_elsewhere_and_after_another_commit(here, project):
    project.write("notes.txt", "Something else")
    project.commit()
    # Another process, so that nothing may rest on the order of a set.
    project.call("harness", "bundle", "--allow-missing", "-o", "../again")
    signed = contents(here / "bundle")
    assert signed.pop("model.sig")
    assert contents(project / "../again") == signed


def test_it_holds_no_row_author_or_path_and_lists_the_text_that_it_holds(project):
    done = bundle(project, "--json")
    held = b"".join(contents(project / "../out").values())
    texts = [row["text"] for row in read_rows(project / "artifacts/data/train.jsonl")]
    private = [f'"{text}"' for text in texts if len(text) > 5]
    assert len(private) > 5
    private += ["toy@example.invalid", str(project.root.parent), f"/{getpass.getuser()}/"]
    assert [text for text in private if text.encode() in held] == []
    assert done.json["text"]["labels"] == ["digit", "letter"]
    assert "rows.csv" in done.json["text"]["inputs"]
    assert "the ids and labels of 21 test rows" in done.json["text"]["predictions"]


def test_without_predictions_it_verifies_and_says_what_it_took_on_trust(project):
    done = bundle(project, "--no-predictions", "--json")
    assert [name for name in done.json["files"] if name.endswith(".jsonl")] == []
    page = (project / "../out/report.html").read_text()
    assert "the scores were not recomputed" in page
    assert 'id="rows"' not in page
    verified = project.verify("../out")
    assert (verified.code, ("not-recomputed", "scores") in verified.found("remarks")) == (0, True)


@pytest.mark.parametrize(
    "name", ["artifacts/train/adapter/harness.json", "stages/train.py", "receipts/parity.json"]
)
def test_a_chain_that_does_not_verify_is_refused(project, name):
    text = (project / name).read_text()
    project.write(name, text.replace('"pass"', '"fail"') + "\n")
    done = bundle(project)
    assert (done.code, name in done.out, "nothing was written" in done.out) == (1, True, True)
    assert not (project / "../out").exists()


def test_absent_files_are_refused_unless_allowed_and_a_bundles_own_always(project):
    assert project.harness("bundle", "-o", "../out").code == 3
    project.git("rm", "-q", "artifacts/train/steps.csv")
    project.commit()
    done = bundle(project)
    assert (done.code, "steps.csv is absent" in done.err) == (3, True)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("/srv/data/rows.csv", "has an absolute path in config.note"),
        ("sqlite:////srv/rows.db", "has an absolute path in config.note"),
        ("../../home/someone/rows.csv", "would hold the path of this project or of a home"),
        ("Bearer 0123abcd4567", "would hold what looks like a secret"),
        ("hf_" + "a1" * 16, "would hold what looks like a secret"),
        ('from the "environment"', "would hold what looks like a secret"),
    ],
)
def test_a_secret_or_a_path_in_a_receipt_is_refused(project, monkeypatch, value, message):
    monkeypatch.setenv("SERVICE_PASSWORD", 'from the "environment"')
    config = project.receipt("evaluate").inputs.config | {"note": value}
    locked = digest_file(path := project / "receipts/evaluate.json", "md5")
    project.reissue("evaluate", inputs={"config": config})
    project.edit("dvc.lock", locked, digest_file(path, "md5"))
    done = bundle(project)
    assert (done.code, message in done.err) == (1, True), done.out + done.err
    assert sorted(path.name for path in project.root.parent.iterdir()) == ["here", "project"]


def test_words_that_only_look_private_pass_and_a_stage_of_ones_own_is_listed(project):
    receipt, locked = (
        project.receipt("evaluate"),
        digest_file(project / "receipts/evaluate.json", "md5"),
    )
    config = receipt.inputs.config | {"a": "data/home/2024/rows.csv", "b": "https://a.invalid/b/c"}
    inputs = {"config": config, "command": ["python", "score.py", "--customer", "Acme"]}
    project.reissue("evaluate", inputs=inputs, results=receipt.results | {"of": "bearer bonds"})
    project.edit("dvc.lock", locked, digest_file(project / "receipts/evaluate.json", "md5"))
    done = bundle(project, "--json")
    assert done.json["text"]["commands"] == ["python score.py --customer Acme"]
    assert {"bearer bonds", "data/home/2024/rows.csv"} <= {*done.json["text"]["own stages"]}


def test_it_replaces_only_what_a_bundle_wrote_and_keeps_a_clone_of_the_hub(here, project):
    here.write("bundle/.git/HEAD", "ref")
    assert bundle(project, "--no-predictions", to=here / "bundle").code == 0
    left = contents(here / "bundle").keys()
    assert not left & {"model.sig", "evidence/evaluate/predictions.jsonl"}
    assert (here / "bundle/.git/HEAD").exists()
    here.write("bundle/README.md", "My own words")
    for place, named in ((here / "bundle", "README.md"), ("stages", "build.py")):
        done = bundle(project, to=place)
        assert (done.code, named in done.err) == (2, True)
    assert (here / "bundle/README.md").read_text() == "My own words"
    assert "would change the bundle" in bundle(project, to=here / "bundle/inner").err
    (project / "../out/README.md").mkdir(parents=True)
    assert "is a folder, where" in bundle(project).err
    assert "a stage's files" in bundle(project, to="artifacts/train/adapter/out").err


def test_the_users_own_card_gives_its_licence_and_text_and_no_score(project):
    own = "\ufeff---\r\nlicense: apache-2.0\r\nbase_model: someone/base\r\n---\r\n# Endings\r\n<!--"
    (project / "card.md").write_bytes(own.encode())
    assert bundle(project, "--card", "card.md").code == 0
    card = ModelCard.load(project / "../out/README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "someone/base")
    assert card.text.startswith("\n# Endings\n\nThis is a LoRA adapter")
    assert card.text.index("| 0.809524 |") < card.text.index("<!--")
    project.write("card.md", f"Trained in {project.root}.")
    assert "the path of this project" in bundle(project, "--card", "card.md").err
    for text, message in (
        ("---\nmodel-index: []\n---", "sets model-index"),
        ("### scores ", "rename"),
    ):
        project.write("card.md", text)
        done = bundle(project, "--card", "card.md")
        assert (done.code, message in done.err) == (2, True)


def test_a_key_of_the_wrong_kind_is_named_and_a_password_comes_from_the_environment(
    here, project, monkeypatch
):
    locked, public = write_keys(here / "locked", b"open sesame")
    edwards, _ = write_keys(here / "edwards", key=ed25519.Ed25519PrivateKey.generate())
    for key in (locked, public, edwards):
        done = bundle(project, "--key", key)
        assert (done.code, f"{key} must be a private key" in done.err) == (2, True)
    monkeypatch.setenv("HARNESS_KEY_PASSWORD", "open sesame")
    assert bundle(project, "--key", locked).code == 0
    assert project.verify("../out", "--public-key", public).json["authentic"] is True


def test_a_score_from_the_past_or_from_outside_the_pipeline_is_refused_by_name(toy, tmp_path):
    old = json.loads(toy.git("show", "first:receipts/evaluate.json"))["predicate"]["id"]
    past = bundle(toy, old)
    restore("programs", tmp_path / "programs")
    outside = bundle(Scratch(tmp_path / "programs"), "receipts/score.json")
    assert (past.code, "only a current score" in past.err) == (2, True)
    assert (outside.code, "not the score of a pipeline's adapter" in outside.err) == (2, True)
    assert not (tmp_path / "out").exists()
