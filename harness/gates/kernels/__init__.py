"""The gates on single kernels, one module each. CONTRIBUTING.md shows how to add one."""

from harness.gates.kernels import attention, conv, delta, gdn, kda, lora, mamba3, pointwise

KERNEL_GATES = {
    gate.name: gate
    for gate in (
        gdn.GATE,
        conv.GATE,
        attention.GATE,
        kda.GATE,
        mamba3.GATE,
        delta.GATE,
        pointwise.NORM_GATE,
        pointwise.GLU_GATE,
        lora.GATE,
    )
}
