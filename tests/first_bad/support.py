import analyzer


def analyse(path, above=None):
    with analyzer.open(path) as run:
        return run.first_bad(above=above)
