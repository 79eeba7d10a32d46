"""The gates on single kernels. CONTRIBUTING.md shows how to add one."""

from harness.gates.kernels import (
    attention,
    attention_forms,
    conv,
    delta,
    delta_rules,
    experts,
    gated_conv,
    lora,
    mamba2,
    mamba3,
    nf4,
    pointwise,
)

KERNEL_GATES = {
    gate.name: gate
    for gate in (
        delta_rules.GDN_GATE,
        conv.GATE,
        attention.GATE,
        attention_forms.CAPPED_GATE,
        attention_forms.SPARSE_GATE,
        gated_conv.GATE,
        delta_rules.KDA_GATE,
        mamba2.SSD_GATE,
        mamba2.GATED_NORM_GATE,
        experts.ROUTING_GATE,
        experts.EXPERTS_GATE,
        mamba3.GATE,
        delta.GATE,
        pointwise.NORM_GATE,
        pointwise.GLU_GATE,
        nf4.GATE,
        lora.GATE,
    )
}
