"""`train.graphs` on a real GPU. Each test runs where determinism is set before fla loads."""

import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from attrs import evolve

from harness.config.structuring import structure
from harness.errors import HarnessError
from harness.gates.model import graphs as gate
from harness.gates.model.setup import adapted_model, bound_kernels, draw_rows
from harness.kernels.packing import Packing
from harness.models.families import family_of
from harness.models.heads import ModelWithHead
from harness.training.config import Train
from harness.training.graphs import Graphs
from harness.training.loop import train_lora
from tests.gates.test_gates_on_gpu import FUSED, afresh, pytestmark  # noqa: F401

FAST = {"precision": "bf16", "delta": "fused", "steps": 6, "batch": 8, "micro_batch": 4}


@pytest.mark.parametrize("generates", [False, True])
def test_a_graph_that_keeps_its_first_rows_fails_the_gate(afresh, generates):  # noqa: F811
    def failures():
        healthy = gate.replays(FUSED, dropout=0.1, generates=generates)
        with patch.object(Packing, "overwrite", lambda own, other: None):
            stale = gate.replays(FUSED, dropout=0.1, generates=generates)
        return [[figure.tensor for figure in report.failures] for report in (healthy, stale)]

    assert afresh(failures) == [[], ["gradients and loss of step 3"]]


def test_recomputed_layers_on_a_base_in_nf4_are_captured_too(afresh):  # noqa: F811
    def failures():
        variant = evolve(FUSED, bench=evolve(FUSED.bench, quantize=True))
        replays = partial(gate.replays, variant, dropout=0.0, generates=True, recompute=True)
        healthy = replays()
        with patch.object(Packing, "overwrite", lambda own, other: None):
            return [[figure.tensor for figure in one.failures] for one in (healthy, replays())]

    assert afresh(failures) == [[], ["gradients and loss of step 3"]]


def test_a_plain_decoder_is_captured_too(afresh):  # noqa: F811
    def failures():
        with tempfile.TemporaryDirectory() as folder:
            preset = {"model_type": "llama", "num_attention_heads": 8, "hidden_size": 512}
            family_of(preset).write_preset(preset, Path(folder), "cuda", 0)
            bench = evolve(FUSED.bench, tiny=Path(folder), family=family_of(Path(folder)))
            variant = evolve(FUSED, bench=bench)
            reports = gate.replays(variant, dropout=0.0, generates=True), gate.filler_rows(variant)
            return [str(figure) for report in reports for figure in report.failures]

    assert afresh(failures) == []


def test_filler_that_comes_before_the_rows_fails_the_gate(afresh):  # noqa: F811
    def failures():
        healthy, of = gate.filler_rows(FUSED), Packing.of
        with patch.object(Packing, "of", lambda n, *rest: of(n[::-1] if rest[1:] else n, *rest)):
            return [bool(report.failures) for report in (healthy, gate.filler_rows(FUSED))]

    assert afresh(failures) == [False, True]


def test_a_run_resumes_to_the_same_bits_and_counts_its_replays(afresh):  # noqa: F811
    def run(graphs, start=None):
        torch.manual_seed(0)
        rows = draw_rows(*range(3, 200, 9))
        config = structure(FAST | {"graphs": graphs, "dropout": 0.1, "checkpoint_every": 3}, Train)
        model, states = adapted_model(FUSED, config.dropout), []

        def save(state):
            tensors = {name: tensor.clone() for name, tensor in state.tensors.items()}
            states.append(evolve(state, steps=list(state.steps), tensors=tensors))

        with bound_kernels(FUSED) as usage:
            replay = Graphs(model, usage) if graphs else None
            steps = train_lora(model, rows, config, start=start, save=save, graphs=replay)
        return steps, states, usage.summary(), replay and len(replay.captured)

    def outcome():
        whole, states, counted, buckets = run(graphs=True)
        resumed, eager = run(graphs=True, start=states[0]), run(graphs=False)
        gap = max(abs(one.loss - other.loss) for one, other in zip(whole, eager[0], strict=True))
        return whole == resumed[0], counted == eager[2], 1 < buckets < 12, gap < 0.1

    assert afresh(outcome) == (True, True, True, True)


def test_a_graph_with_other_bits_stops_the_run(afresh):  # noqa: F811
    def message():
        model, hidden = adapted_model(FUSED), ModelWithHead.hidden

        def off_in_a_graph(*given):
            return hidden(*given) * (1.01 if torch.cuda.is_current_stream_capturing() else 1)

        with (
            pytest.raises(HarnessError) as raised,
            bound_kernels(FUSED) as usage,
            patch.object(ModelWithHead, "hidden", off_in_a_graph),
        ):
            Graphs(model, usage)(draw_rows(9, 70), {"three": 2, "five": 1, "eleven": 2})
        return str(raised.value)

    assert "other bits" in afresh(message)
