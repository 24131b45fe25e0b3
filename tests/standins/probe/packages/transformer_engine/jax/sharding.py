from contextlib import contextmanager

resources = []


class MeshResource:
    pass


@contextmanager
def global_shard_guard(resource):
    resources.append(resource)
    yield
    resources.pop()
