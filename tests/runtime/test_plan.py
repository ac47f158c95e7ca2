import pytest

from hrvrl_fast.runtime.plan import JobSize, create_plan


@pytest.mark.parametrize(
    ("job", "device", "expected"),
    [
        (JobSize(1), "cpu", ("fp32", "reference", False, False)),
        (JobSize(1, 7), "cpu", ("fp32", "auto", False, False)),
        (JobSize(100), "cpu", ("auto", "auto", True, False)),
        (JobSize(None), "cpu", ("auto", "auto", True, False)),
        (JobSize(100), "cuda:0", ("auto", "reference", True, False)),
        (JobSize(200, 7), "cuda:0", ("auto", "cached", True, False)),
        (JobSize(10_000), "cuda:0", ("auto", "auto", True, False)),
        (JobSize(None), "cuda:0", ("auto", "auto", True, True)),
    ],
)
def test_plan_follows_the_job_size(job, device, expected):
    plan = create_plan(job, "tiny", 512, device, "auto", 16)
    assert (plan.precision, plan.backend, plan.compiled_loading, plan.cuda_graphs) == expected


def test_backend_variable_applies_to_gpus_only(set_environment):
    set_environment(HRVRL_FAST_BACKEND="reference")
    backends = [create_plan(JobSize(None), "tiny", 512, device, "auto", 1).backend for device in ("cuda:0", "cpu")]
    assert backends == ["reference", "auto"]


def test_auxiliary_model_takes_the_cpu_kernels_with_the_main_model():
    for photo_count, expected in (15, "reference"), (16, "auto"):
        jobs = {512: JobSize(photo_count), 128: JobSize(photo_count, is_auxiliary=True)}
        assert {create_plan(job, "atto", size, "cpu", "auto", 16).backend for size, job in jobs.items()} == {expected}
