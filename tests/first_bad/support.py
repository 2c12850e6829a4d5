from analyzer.findings.first_bad import first_bad
from analyzer.run import Run


def analyse(path, above=None):
    with Run([path]) as run:
        return first_bad(run, above)
