from maxtext.utils.exceptions import StopTraining


class DataLoader:
    def __init__(self, first_step, ends_at):
        self.step, self.ends_at = first_step, ends_at

    def load_next_batch_pre_sharding(self):
        if self.step == self.ends_at:
            raise StopTraining(
                "You may have run out of training data. Received <class 'StopIteration'> exception: ()"
            )
        self.step += 1
