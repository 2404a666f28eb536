import pytest

from fedmix.launch.local import LocalWorkers
from fedmix_client.plan import WorkerPlan
from fedmix_common.cores import available_cores
from fedmix_common.devices import choose_gpu, gpu_id
from fedmix_common.errors import InputError


def test_auto_spreads_a_hosts_workers_over_its_gpus():
    assert [choose_gpu("auto", slot, 3) for slot in range(5)] == [0, 1, 2, 0, 1]
    assert choose_gpu("auto", 4, 0) is None
    assert choose_gpu("cuda:1", 0, 2) == 1


@pytest.mark.parametrize(("requested", "gpus"), [("cuda", 0), ("cuda:2", 2), ("gpu", 2)])
def test_a_device_that_is_not_there_is_refused(requested, gpus):
    with pytest.raises(InputError, match="--device"):
        choose_gpu(requested, 0, gpus)


def test_gpus_are_chosen_from_the_inherited_list():
    assert (gpu_id(1, "4, GPU-ab"), gpu_id(1, None)) == ("GPU-ab", "1")


def test_workers_never_ask_for_more_cores_than_there_are(tmp_path):
    plan = WorkerPlan(tmp_path, device="cpu", threads=1)
    assert LocalWorkers(plan, None, cohort=10**6).count == available_cores()
    with pytest.raises(InputError, match="cores"):
        LocalWorkers(WorkerPlan(tmp_path, device="cpu", threads=2), available_cores(), cohort=10)
