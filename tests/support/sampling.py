"""What the default run leaves to `--thorough`.

    @pytest.mark.thorough                   the whole test, or one `pytest.param`
    @pytest.mark.thorough(unless={...})     the cases whose parameters do not have one of the listed values
    @pytest.mark.thorough(cover=True)       the cases beyond a few that show each value of each parameter on each device
    @pytest.mark.thorough(one_in=3)         two thirds of the cases on each device

Cases marked `kernel_path` or `sanitize` always run, and the last two forms keep all those on NumPy.
The option reaches the tests, and the processes that they start, as a variable of the environment.
"""

import collections
import math
import os
import re
import zlib

VARIABLE = "CUPY_ACT_TEST_THOROUGH"
DEVICES = ("backend", "device")
# Nearly every case here traces, compiles or starts a process.
SLOW_FILES = re.compile(r"test_(torch|jax|autograd|conv_frameworks|compile|benchmarks|every_family|large_plans)")


def is_thorough():
    return os.environ.get(VARIABLE) == "1"


def is_in_a_slow_matrix(item):
    """And has no rule of its own. The default run takes a third of its cases."""
    return hasattr(item, "callspec") and SLOW_FILES.match(item.path.name) and not item.get_closest_marker("thorough")


def sample(cases, step, first=0):
    """For a loop inside a test."""
    return list(cases) if is_thorough() else list(cases)[first::step]


def _beyond_a_cover(items):
    values = {item: [(name, id(value)) for name, value in item.callspec.params.items()] for item in items}
    uses = collections.Counter()
    while values:
        # The most new values, and then the least used ones, so that the short axes take turns.
        best = min(
            values, key=lambda item: (sum(uses[v] > 0 for v in values[item]), sum(uses[v] for v in values[item]))
        )
        if all(uses[value] for value in values[best]):
            break
        uses.update(values.pop(best))
    return list(values)


def left_out(items):
    found, matrices = set(), collections.defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("thorough")
        if mark is None or item.get_closest_marker("kernel_path") or item.get_closest_marker("sanitize"):
            continue
        if not mark.kwargs:
            found.add(item)
            continue
        params = item.callspec.params
        if "unless" in mark.kwargs:
            if any(params[name] not in kept for name, kept in mark.kwargs["unless"].items()):
                found.add(item)
        elif params.get("backend") != "numpy":  # which compiles nothing
            key = item.parent, item.originalname, *map(params.get, DEVICES)
            matrices[mark.kwargs.get("one_in"), key].append(item)
    for (one_in, _), cases in matrices.items():
        if one_in:  # shuffled, as a stride would keep meeting one value of an axis
            cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        found.update(cases[math.ceil(len(cases) / one_in) :] if one_in else _beyond_a_cover(cases))
    return found
