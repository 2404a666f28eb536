"""One step on an update's way from a worker to the coordinator's rule."""

from fedmix_common.tensors.flat import FlatTensors, Layout


class Stage:
    """Workers run the stages forwards, and the coordinator runs them backwards."""

    needs_single_updates = True  # or else a worker may add up its clients' first

    def layout_after(self, layout: Layout) -> Layout:
        return layout

    def at_worker(self, update: FlatTensors) -> FlatTensors:
        return update

    def at_coordinator(self, update: FlatTensors) -> FlatTensors:
        return update
