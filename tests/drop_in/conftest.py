"""These checks need packages of their own, so pytest takes them only by name, as `run` does."""

collect_ignore_glob = ["test_*.py"]
