"""Some costly tests run one path on many architectures or vocabularies, and take turns in CI.

`@pytest.mark.rotating(3)` collects every third of a test's slow cases, starting from one that
depends on the number of commits. So a failure repeats wherever that commit is checked out.
"""

import subprocess
from collections import Counter

from tests.support.commands import ROOT


def this_commits_turn(items):
    command = ["git", "rev-list", "--count", "HEAD"]
    commits = int(subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout or 0)
    seen, kept = Counter(), []
    for item in items:
        if (mark := item.get_closest_marker("rotating")) and item.get_closest_marker("slow"):
            seen[test := (item.path, item.originalname)] += 1
            if (seen[test] + commits) % mark.args[0]:
                continue
        kept.append(item)
    return kept
