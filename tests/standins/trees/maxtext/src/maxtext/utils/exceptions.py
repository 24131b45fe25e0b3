class StopTraining(Exception):
    """MaxText logs it, and exits with 0."""
