import harness

with harness.stage(packages=()) as run:
    numbers = run.input("raw.csv").read_text().split()
    run.output("artifacts/data/test.txt").write_text(" ".join(numbers))
