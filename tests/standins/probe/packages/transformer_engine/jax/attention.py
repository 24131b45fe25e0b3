class SequenceDescriptor:
    """As in the versions that do not take `is_thd`."""

    @classmethod
    def from_segment_ids_and_pos(cls, segment_ids, segment_pos=None):
        assert segment_ids.ndim == 2 and segment_ids.shape == segment_pos.shape
        descriptor = cls()
        descriptor.segment_ids = segment_ids
        return descriptor
