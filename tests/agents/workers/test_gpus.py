from tradesim_agents.workers.gpus import claim_gpu


def test_each_worker_claims_a_gpu_of_its_own_and_a_freed_one_is_taken_again(tmp_path):
    def new_worker():
        return claim_gpu(["a", "b", "c"], tmp_path)

    claims = [new_worker() for _ in range(4)]
    assert [claim.device_index for claim in claims[:3]] == [0, 1, 2]
    assert claims[3].lock is None
    claims[1].lock.release()
    assert new_worker().device_index == 1
