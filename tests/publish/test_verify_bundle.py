"""A stranger's check of a bundle: accidents, forgeries, and what a download adds."""

import copy
import json
import os
import random
import shutil
import sys
import threading

import pytest
from huggingface_hub import snapshot_download
from model_signing import hashing, signing

from harness.identity.canonical import digest_value
from harness.identity.files import digest_file
from harness.publish.comparing import by_place
from harness.publish.layout import MANIFEST, RECEIPTS
from harness.publish.listing import MOST_ENTRIES
from harness.publish.manifest import encode_json, read_manifest
from tests.project.mock_hub import COMMIT, NAME, MockHub
from tests.publish.bundles import contents, forge, receipts_of, relist

pytestmark = pytest.mark.xdist_group("publish")
KEY = "--public-key", "owner.pub"


def kinds(done):
    return {finding["kind"] for finding in done.json["findings"]}


def test_it_verifies_and_is_audited_with_no_git_dvc_torch_or_network(here):
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'dvc', 'dvc_data', 'git']))\n"
        "def forbid(event, _):\n"
        "    assert event not in ('socket.connect', 'socket.getaddrinfo', 'subprocess.Popen')\n"
        "sys.addaudithook(forbid)\n"
        "from harness.cli import main; main()"
    )
    verified = here.call(sys.executable, "-c", program, "verify", "bundle", *KEY)
    assert "authentic: signed by owner.pub" in verified.out
    [trace] = here.call(sys.executable, "-c", program, "audit", "bundle", "--json").json["traces"]
    assert (trace["gated"], trace["made_by"]["stage"]) == (True, "train")
    assert trace["scores"]["ending"]["accuracy"] == 0.809524


@pytest.mark.parametrize("flags", [KEY, ()])
def test_each_file_that_is_changed_or_removed_is_refused(here, flags):
    files = contents(here / "bundle")
    assert len(files) == 18
    for name, content in files.items():
        middle = len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        for changed in (flipped, content + b"\n", b"", None):
            (path := here / "bundle" / name).unlink()
            if changed is not None:
                path.write_bytes(changed)
            done = here.verify("bundle", *flags)
            # Without a key, a bundle that has no signature is an unsigned one.
            if flags or name != "model.sig" or changed not in (None, flipped):
                assert (done.code, done.json["authentic"]) == (1, False), name
            path.write_bytes(content)
    assert here.verify("bundle", *flags).code == 0


@pytest.mark.parametrize(
    "name", ["modeling.py", "evidence/.gitattributes", "evidence/receipts/x.json", ".github/x.yml"]
)
def test_an_added_file_is_refused(here, name):
    here.write(f"bundle/{name}", "")
    for done in (here.verify("bundle", *KEY), here.harness("audit", "bundle", "--json")):
        assert (done.code, done.found()) == (1, {("file", name)})


def test_only_the_right_key_makes_it_authentic(here):
    wrong = here.verify("bundle", "--public-key", "stranger.pub")
    assert (wrong.code, wrong.found()) == (1, {("signature", "stranger.pub")})
    assert "must be a public key" in here.verify("bundle", "--public-key", "owner.pem").err
    for _ in ("signed", "stripped"):
        for command in ("verify", "audit"):
            done = here.harness(command, "bundle")
            assert (done.code, "authentic" in done.out) == (0, False)
            assert "the word of whoever made or signed the bundle" in done.out
        assert here.verify("bundle").json["authentic"] is False
        (here / "bundle/model.sig").unlink(missing_ok=True)
    assert here.verify("bundle", *KEY).code == 1


def test_the_part_of_a_signature_that_no_key_covers_may_not_change_either(here):
    here.edit("bundle/model.sig", '"keyid":""', '"keyid":"x"')
    assert here.verify("bundle", *KEY).code == 1


def test_a_forgery_that_keeps_the_old_signature_is_refused(here):
    signature = (here / "bundle/model.sig").read_bytes()
    here.write("bundle/report.html", "All is well")
    relist(here / "bundle")
    assert here.verify("bundle").code == 0
    (here / "bundle/model.sig").write_bytes(signature)
    assert [kinds(here.verify("bundle", *flags)) for flags in (KEY, ())] == [{"signature"}] * 2


@pytest.mark.parametrize(("left_out", "code"), [([], 0), (["evidence"], 1)])
def test_a_later_signature_by_model_signing_counts_if_it_covers_every_file(here, left_out, code):
    (here / "bundle/model.sig").unlink()
    signer = signing.Config().use_elliptic_key_signer(private_key=here / "owner.pem")
    signer.set_hashing_config(hashing.Config().set_ignored_paths(paths=left_out))
    signer.sign(here / "bundle", here / "bundle/model.sig")
    assert here.verify("bundle", *KEY).code == code


def test_what_a_download_from_the_hub_adds_is_no_change(here):
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        hub.files = contents(here / "bundle") | {".gitattributes": b"*.safetensors filter=lfs\n"}
        source = {"revision": COMMIT, "endpoint": hub.url, "cache_dir": here / "cache"}
        copied = snapshot_download(NAME, local_dir=here / "copied", **source)
        linked = snapshot_download(NAME, **source)
        hub.shutdown()
    link = here / linked / "heads.safetensors"
    assert (link.is_symlink(), (here / copied / ".cache").is_dir()) == (True, True)
    assert [here.verify(folder, *KEY).code for folder in (copied, linked)] == [0, 0]
    # A large file's blob is itself a link, to the store that all of a cache's models share.
    blob = link.resolve()
    for store, code in (("cache/blobs/ab/abcd", 0), ("elsewhere/blobs/ab/abcd", 1)):
        (here / store).parent.mkdir(parents=True)
        shutil.copyfile(blob, here / store)
        blob.unlink()
        blob.symlink_to(here / store)
        assert here.verify(linked, *KEY).code == code


@pytest.mark.parametrize("name", ["heads.safetensors", "evidence/train"])
def test_a_link_out_of_the_folder_is_refused_though_its_bytes_are_right(here, name):
    (here / "bundle" / name).rename(here / "moved")
    (here / "bundle" / name).symlink_to(here / "moved")
    done = here.verify("bundle")
    assert (done.code, ("link", name) in done.found()) == (1, True)


def test_a_pipe_is_never_read_and_a_manifest_leads_nowhere_else(here):
    os.mkfifo(here / "pipe")
    outside = {"../pipe": "0" * 64, str(here / "owner.pub"): digest_file(here / "owner.pub")}
    relist(here / "bundle", files=read_manifest(here / "bundle" / MANIFEST).files | outside)
    assert here.verify("bundle").found() == {("file", name) for name in outside}
    (here / "pipe").rename(here / "bundle" / MANIFEST)
    assert here.verify("bundle").found() == {("link", MANIFEST), ("file", MANIFEST)}


def test_another_version_another_folder_and_too_many_files_are_errors(here):
    values = json.loads((here / "bundle" / MANIFEST).read_bytes()) | {"schema": "harness.bundle.v2"}
    del values["id"]
    (here / "bundle" / MANIFEST).write_bytes(encode_json(values | {"id": digest_value(values)}))
    errors = [here.verify("bundle"), here.verify("."), here.verify(*KEY)]
    for number in range(MOST_ENTRIES):
        here.write(f"bundle/{number}", "")
    errors.append(here.verify("bundle"))
    messages = ["upgrade harness", "is not a bundle", "only a bundle is signed", "over 2,000 files"]
    for done, message in zip(errors, messages, strict=True):
        assert (done.code, message in done.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "old", "new", "kind"),
    [
        ("README.md", "value: 0.809524", "value: 0.909524", "card"),
        ("README.md", "| 0.809524 |", "| 0.909524 |", "card"),
        ("README.md", "| 9 |\n\n", "| 9 |\n| test | other | accuracy | 1.0 | | | 9 |\n\n", "card"),
        ("README.md", "\n## Scores", "\n<!--\n## Scores", "card"),
        ("README.md", "\n## Use it", "\n## Scores \n", "card"),
        ("bom.cdx.json", '"0.809524"', '"0.909524"', "bom"),
        ("bom.cdx.json", '"5.27.1"', '"5.28.0"', "bom"),
        ("harness.json", "digit", "other", "contents"),
        ("evidence/evaluate/predictions.jsonl", "digit", "letter", "contents"),
    ],
)
def test_an_edit_is_refused_under_a_new_manifest_too(here, name, old, new, kind):
    here.edit(f"bundle/{name}", old, new)
    relist(here / "bundle")
    done = here.verify("bundle")
    assert (done.code, kinds(done)) == (1, {kind})
    assert "does not hold" in here.harness("verify", "bundle").out


def test_a_bom_cannot_hide_a_figure_behind_a_dotted_key(here):
    true = json.loads((here / "bundle/bom.cdx.json").read_bytes())
    false = json.loads(json.dumps(true).replace("0.809524", "0.909524"))
    here.write("bundle/bom.cdx.json", json.dumps(false | by_place(true)))
    relist(here / "bundle")
    assert kinds(here.verify("bundle")) == {"bom"}


def _gate(**changes):
    return lambda receipt: receipt.results["gates"]["gdn/torch/fp32"].update(changes)


def _without_gates(receipt):
    for stage in ("parity", "repeat"):
        receipt.inputs.upstream.pop(stage)


@pytest.mark.parametrize(
    ("edits", "kind"),
    [
        ({}, None),
        ({"evaluate": lambda x: x.results["scores"]["ending"].update(accuracy=0.99)}, "score"),
        ({"evaluate": lambda x: x.results.update(rows="0" * 64)}, "identity"),
        ({"evaluate": lambda x: x.results.update(rows="0" * 64, identities={})}, "conflict"),
        ({"evaluate": lambda x: x.results["base"].update(weights="0" * 64)}, "conflict"),
        ({"train": lambda x: x.results["base"].update(weights="0" * 64)}, "conflict"),
        ({"parity": _gate(status="fail")}, "gate"),
        ({"parity": _gate(worst={"value": 0.1, "bound": 1e-5})}, "gate"),
        ({"data": lambda x: x.outputs["artifacts/data/test.jsonl"].update(sha256="0")}, "conflict"),
        ({"train": _without_gates, "evaluate": _without_gates}, "ungated"),
        ({"train": _without_gates}, "ungated"),
        ({"evaluate": lambda x: x.inputs.upstream.update(train="0" * 64)}, "incomplete"),
    ],
)
def test_receipts_with_new_ids_still_have_to_agree(here, edits, kind):
    forge(here / "bundle", **edits)
    done = here.verify("bundle")
    assert (done.code, kind in kinds(done)) == ((1, True) if kind else (0, False))
    assert here.harness("verify", "bundle").code == done.code


def test_a_receipt_that_is_gone_from_the_manifest_too_is_missed(here):
    next((here / "bundle" / RECEIPTS).glob("repeat-*")).unlink()
    relist(here / "bundle")
    assert "incomplete" in kinds(here.verify("bundle"))


@pytest.mark.parametrize("seed", range(3))
def test_results_of_any_shape_give_findings_and_no_crash(here, seed):
    draw, odd = random.Random(seed), [None, [], {}, "text", -1, True, [[]], {"a": {}}]
    here.write("policy.yaml", "{allow_unsigned: true, gates: [gdn], no_shared_rows: true}")

    def mangle(receipt):
        for _ in range(4):
            part = draw.choice([receipt.results, receipt.inputs.config, receipt.inputs.runtime])
            key = draw.choice(sorted(part))
            while isinstance(part[key], dict) and part[key] and draw.random() < 0.7:
                part = part[key]
                key = draw.choice(sorted(part))
            part[key] = copy.deepcopy(draw.choice(odd))

    for attempt in range(8):
        folder = shutil.copytree(here / "bundle", here / str(attempt))
        forge(folder, restate=False, **dict.fromkeys(receipts_of(folder), mangle))
        assert here.harness("verify", folder, "--policy", "policy.yaml").code in (1, 2)
        assert here.harness("audit", folder).code in (1, 2)
    assert here.harness("report", folder, "-o", "page.html").code in (1, 2)
