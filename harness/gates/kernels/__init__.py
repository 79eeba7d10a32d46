"""The gates on single kernels. CONTRIBUTING.md shows how to add one."""

from harness.gates.kernels import attention, conv, delta, delta_rules, lora, mamba3, pointwise

KERNEL_GATES = {
    gate.name: gate
    for gate in (
        delta_rules.GDN_GATE,
        conv.GATE,
        attention.GATE,
        delta_rules.KDA_GATE,
        mamba3.GATE,
        delta.GATE,
        pointwise.NORM_GATE,
        pointwise.GLU_GATE,
        lora.GATE,
    )
}
