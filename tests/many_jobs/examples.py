"""Expanding the manual's configs, whose files do not exist."""

from blockpredict.jobs.expanding import load_jobs


def jobs_of(settings):
    if isinstance(names := settings.get("for_each"), dict):
        listed = {name: ["a", "b"] if each == "found" else each for name, each in names.items()}
        settings = settings | {"for_each": listed}
    return load_jobs(settings)
