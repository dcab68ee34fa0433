"""All that is known of the run folders of earlier releases. Nothing else tests a version.

An old run is one that began in version 1 or 2. It stays so once its folder is upgraded.
"""

from blockpredict.jobs.migrations.checksums import damage, lost_chunks, renew_checksums
from blockpredict.jobs.migrations.folders import read_plan, upgrade
from blockpredict.jobs.migrations.progress import read_progress
from blockpredict.jobs.migrations.resuming import (
    as_read_now,
    hints,
    ruling,
    to_go_on_with,
    with_present_digest,
)
from blockpredict.jobs.migrations.samples import limits_of_sample, sampled_edits
from blockpredict.jobs.migrations.stored_plans import is_old as keeps_its_placement

__all__ = [
    "as_read_now",
    "damage",
    "hints",
    "keeps_its_placement",
    "limits_of_sample",
    "lost_chunks",
    "read_plan",
    "read_progress",
    "renew_checksums",
    "ruling",
    "sampled_edits",
    "to_go_on_with",
    "upgrade",
    "with_present_digest",
]
