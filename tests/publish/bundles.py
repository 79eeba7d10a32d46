"""Keys, and a forger who recomputes every digest that needs no key."""

import json
import re
import shutil

from attrs import evolve
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from harness.identity.files import digest_file
from harness.publish import layout
from harness.publish.bom import write_bom
from harness.publish.card import write_card
from harness.publish.evidence import Evidence, chain_of
from harness.publish.listing import list_bundle
from harness.publish.manifest import read_manifest
from harness.receipts.codec import read_receipt, write_receipt
from harness.receipts.graph import in_order


def write_keys(stem, password=None, key=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    how = pem.BestAvailableEncryption(password) if password else pem.NoEncryption()
    private, public = stem.with_suffix(".pem"), stem.with_suffix(".pub")
    private.write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, how))
    form = pem.PublicFormat.SubjectPublicKeyInfo
    public.write_bytes(key.public_key().public_bytes(pem.Encoding.PEM, form))
    return private, public


def contents(folder):
    return {name: path.read_bytes() for name, path in list_bundle(folder).files.items()}


def relist(folder, **changes):
    """A new manifest, of the files as they are now."""
    (folder / layout.SIGNATURE).unlink(missing_ok=True)
    files = {name: digest_file(path) for name, path in list_bundle(folder).files.items()}
    del files[layout.MANIFEST]
    manifest = evolve(read_manifest(folder / layout.MANIFEST), **{"files": files} | changes)
    (folder / layout.MANIFEST).write_bytes(manifest.encode())


def receipts_of(folder):
    return {one.stage: one for one in map(read_receipt, (folder / layout.RECEIPTS).iterdir())}


def forge(folder, *, restate=True, **edits):
    """Each edit changes a stage's receipt in place. With `restate`, the card and BOM follow."""
    manifest, new = read_manifest(folder / layout.MANIFEST), {}
    receipts = in_order(receipts_of(folder).values())
    shutil.rmtree(folder / layout.RECEIPTS)
    for old in receipts:
        upstream = {stage: new[cited].id for stage, cited in old.inputs.upstream.items()}
        receipt = evolve(old, inputs=evolve(old.inputs, upstream=upstream))
        edits.get(old.stage, lambda _: None)(receipt)
        new[old.id] = receipt = evolve(receipt)
        write_receipt(folder / layout.receipt_file(receipt), receipt)
    score = new[manifest.score]
    if restate:
        chain = chain_of(score, {one.id: one for one in new.values()}.get)
        evidence = Evidence(score, chain, lambda *_: None, {})
        (folder / layout.CARD).write_bytes(write_card(evidence, None))
        (folder / layout.BOM).write_bytes(write_bom(evidence))
    commits = {new[id_].id: commit for id_, commit in manifest.commits.items()}
    relist(folder, score=score.id, commits=commits)


def run_the_card(folder, **values):
    """The last Python on the card, with these names set. Gives its `answer`."""
    *_, lines = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(lines, scope := {"ADAPTER": str(folder), **values})
    return scope["answer"]


def read_rows(path):
    return list(map(json.loads, path.read_bytes().splitlines()))
