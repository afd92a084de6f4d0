"""What the jobs' own log shows."""

from collections import Counter


def starts(site, version=None):
    """How often each job was started, by label."""
    return Counter(line["label"] for line in site.starts() if version in (None, line["version"]))


def given(site, label):
    """What a `Collect` job was passed, in its only run."""
    [line] = site.lines("end", label)
    return line["given"]


def overlaps(site, prefix, version=None):
    """The jobs whose label starts like this, and which began while another such job ran."""
    lines = [
        line
        for line in site.starts() + site.lines("end")
        if line["label"].startswith(prefix) and version in (None, line["version"])
    ]
    running, found = 0, []
    for line in sorted(lines, key=lambda line: line["time"]):
        running += 1 if line["event"] == "start" else -1
        found += [line["label"]] * (running > 1)
    return found
