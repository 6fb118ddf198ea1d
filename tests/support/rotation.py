"""Some costly tests run one path on many architectures or vocabularies, and take turns in CI.

`@pytest.mark.rotating(3)` collects every third of a test's slow cases, starting from one that
depends on the number of commits. So a failure repeats wherever that commit is checked out.
The marked tests of one file that have no cases take turns with each other.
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
            has_cases = hasattr(item, "callspec")
            seen[test := (item.path, has_cases and item.originalname)] += 1
            if (seen[test] + commits) % mark.args[0]:
                continue
        kept.append(item)
    return kept
