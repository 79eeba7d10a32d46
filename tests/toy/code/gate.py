from lib.kernel import step

import harness

with harness.stage(packages=()) as run:
    error = abs(step(1, 1) - 2)
    status = "pass" if error <= run.config["gate"]["bound"] else "fail"
    run.report(gates={"step/python/fp32": {"status": status, "error": error}})
    if status == "fail":
        raise harness.GateFailed(f"step is off by {error}")
