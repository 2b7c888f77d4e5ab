def pytest_configure(config):
    config.addinivalue_line(
        "markers", "probes(*names): shows the behaviour of these names of the mirrored module"
    )
