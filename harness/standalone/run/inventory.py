"""List a Python environment as JSON.

This is run by the child's own interpreter, which may be old and has none of our packages.
"""

import json
import platform
import re
import sys
from importlib import metadata, util


def main() -> None:
    distributions: "dict[str, str]" = {}  # noqa: UP037
    for distribution in metadata.distributions():
        fields = distribution.metadata
        if fields and fields["Name"]:
            name = re.sub(r"[-_.]+", "-", fields["Name"]).lower()
            distributions.setdefault(name, fields["Version"])  # the first on the path is imported
    locations = {}
    for name in sys.argv[1:]:
        spec = util.find_spec(name)
        if spec:
            locations[name] = list(spec.submodule_search_locations or [str(spec.origin)])
    inventory = {
        "python": platform.python_version(),
        "architecture": platform.machine(),
        "distributions": distributions,
        "locations": locations,
    }
    sys.stdout.write(f"\n{json.dumps(inventory)}\n")


if __name__ == "__main__":
    main()
