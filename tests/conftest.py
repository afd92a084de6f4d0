import os
import random
import re
import zlib

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.deployments"]

#: How much of the slow tests, and of the others, a sample has. All would take CI too long.
SLOW_SHARE, REPEATED_SHARE = 0.5, 0.25

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("CELERY_") or name == "QUEUE_KEY"]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption(
        "--all", action="store_true", help="run the slow tests, and each test on every deployment"
    )
    parser.addoption(
        "--sample", default="", help="run a part of what the default leaves out, which this picks"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The full matrix takes too long for everyday use, so each test runs on one combination."""
    # A test that picks the threads or solo pool would be the same on both pools of processes.
    items[:] = [item for item in items if not re.search(r"/jobs\b.*(threads|solo)", item.name)]
    if config.getoption("--all"):
        return
    sample = config.getoption("--sample")
    axes, groups = ("anywhere", "each_storage", "beside", "own_pool", "on_a_server", "pool"), {}
    for item in items:
        spec = getattr(item, "callspec", None)
        rest = spec and repr([spec.params[name] for name in spec.params if name not in axes])
        varies, is_slow = spec and any(a in spec.params for a in axes), "slow" in item.keywords
        if (varies or is_slow) and "alone" not in item.keywords if sample else not is_slow:
            key = (item.nodeid.partition("[")[0], rest) if varies else item
            groups.setdefault(key, []).append(item)
    chosen = set()
    for group in groups.values():
        if not sample:  # Then it is one that needs no server, where there is one.
            group = [item for item in group if "sqlite" in item.name] or group
        seed = f"{sample}{group[0].nodeid}".encode()
        draw = random.Random(seed)
        share = SLOW_SHARE if "slow" in group[0].keywords else REPEATED_SHARE
        if not sample:
            chosen.add(group[zlib.crc32(seed) % len(group)])
        elif draw.random() < share:
            chosen.add(draw.choice(group))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
