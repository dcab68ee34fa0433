"""Every key of the config is compared on a resume, unless it is listed as free."""

import pytest
from pydantic import create_model

import blockpredict
from blockpredict.jobs.settings import differences
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.stored_plan import read_plan


def with_new_key(section, value):
    kind = create_model("Extended", __base__=type(section), new_key=(int, 0))
    return kind.model_construct(**dict(section), new_key=value)


@pytest.mark.parametrize("section", ["model", "input", "output", "blocks"])
def test_a_key_that_the_fingerprint_has_never_heard_of_is_compared(job, section):
    blockpredict.run(job.config, serial=True)
    plan = read_plan(RunFolder(job.run_folder))

    def planned(value):
        old = getattr(plan.config, section)
        new = (with_new_key(old[0], value),) if type(old) is tuple else with_new_key(old, value)
        return plan.model_copy(update={"config": plan.config.model_copy(update={section: new})})

    assert differences(planned(1), planned(1)) == []
    assert differences(planned(1), planned(2)) == [f"{section}.new_key was 1, and is now 2"]
