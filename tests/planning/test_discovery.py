"""Which devices a job gets on a node. No GPU is present, so NVML and CUDA's device list are stand-ins."""

import subprocess
from dataclasses import replace

import pynvml
import pytest

from jobs.config import compose_settings
from jobs.errors import WorkerError
from jobs.llama import build, probe
from jobs.planning.catalogue import cards, identify
from jobs.planning.discovery import local_devices
from jobs.planning.node import check_build
from jobs.planning.planner import make_plan
from jobs.planning.replica import Demand
from tests.support.fake_gpus import CONTEXT_MIB, MIB, Card, install

DEMAND = Demand(rows=1000, longest_tokens=1024, mean_tokens=1024, mean_prompt_tokens=900)


def devices(*overrides):
    return local_devices(compose_settings(list(overrides)))


@pytest.fixture
def node(monkeypatch):
    """By the bus: a P40, an A40, an H100 and an A40 that is partly taken. CUDA's order is c, b, d, a."""
    found = [
        Card("Tesla P40", "GPU-aaaa-1", 0x01, 23040),
        Card("NVIDIA A40", "GPU-bbbb-2", 0x41, 45500, speed=2),
        Card("NVIDIA H100 80GB HBM3", "GPU-cccc-3", 0x81, 81000, speed=3),
        Card("NVIDIA A40", "GPU-dddd-4", 0xC1, 45500, used_mib=5000, speed=2),
    ]
    install(monkeypatch, found)
    return found


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, "cbda"),
        ("0,2,3", "cda"),
        ("3,1", "ab"),
        ("GPU-dddd-4,GPU-aaaa", "da"),
        ("1,7,0", "b"),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
    ],
)
def test_cuda_and_nvml_agree_on_each_card_however_they_number_them(node, monkeypatch, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    truth = {"a": ("p40", 23040), "b": ("a40", 45500), "c": ("h100", 81000), "d": ("a40", 40500)}
    assert [
        (device.uuid[4], device.card, device.free_bytes // MIB + CONTEXT_MIB) for device in devices()
    ] == [(letter, *truth[letter]) for letter in expected]


def test_each_child_is_shown_its_own_cards_by_uuid_in_the_order_of_its_layers(node, llama_70b, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0,1")
    replicas = make_plan(compose_settings([]), llama_70b, DEMAND).replicas
    shown = [probe.child_environment(replica)["CUDA_VISIBLE_DEVICES"] for replica in replicas]
    assert shown == ["GPU-cccc-3", "GPU-bbbb-2,GPU-dddd-4"]


def test_named_cards_are_picked_from_the_visible_ones_within_the_stated_memory(node):
    chosen = devices("gpus.devices=[p40,{card:a40,free_mib:30000}]")
    assert [(device.uuid, device.free_bytes // MIB) for device in chosen] == [
        ("GPU-aaaa-1", 23040 - CONTEXT_MIB),
        ("GPU-bbbb-2", 30000),
    ]
    assert devices("gpus=cpu") == []


def test_another_jobs_card_is_passed_over(node):
    node[2].error = pynvml.NVML_ERROR_NO_PERMISSION
    assert [device.card for device in devices()] == ["a40", "a40", "p40"]


def test_mig_slices_are_found_by_uuid_and_never_share_a_replica(monkeypatch, qwen_7b):
    slices = [
        Card("", f"MIG-{n}{n}", 0, size, speed=part)
        for n, (size, part) in enumerate([(9700, 1)] * 2 + [(40000, 3)])
    ]
    install(monkeypatch, [Card("NVIDIA A100-SXM4-80GB", "GPU-aaaa", 7, 81000, slices=slices)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-11,MIG-22")
    replicas = make_plan(compose_settings([]), qwen_7b, DEMAND).replicas
    assert [[share.uuid for share in replica.devices] for replica in replicas] == [["MIG-22"], ["MIG-11"]]
    assert replicas[1].devices[0].free_bytes < 9700 * MIB

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-00,MIG-11")
    long = replace(DEMAND, longest_tokens=65536)
    assert make_plan(
        compose_settings(["gpus.devices=[{card:a100_80,free_mib:9000},{card:a100_80,free_mib:9000}]"]),
        qwen_7b,
        long,
    ).fits
    assert not make_plan(compose_settings([]), qwen_7b, long).fits


def test_a_cpu_only_build_on_a_gpu_node_stops_with_the_install_command(node, monkeypatch):
    monkeypatch.setattr(build, "has_cuda", lambda: False)
    with pytest.raises(WorkerError, match="scripts/install --cluster p40,a40,h100") as stop:
        check_build(compose_settings([]))
    assert (stop.value.status, stop.value.repeats) == ("wrong_build", True)


@pytest.mark.skipif(build.has_cuda(), reason="needs a build without CUDA")
def test_a_job_for_gpus_stops_before_staging_if_the_build_has_no_cuda(cli, tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n')
    staging = ["staging.mode=always", f"staging.dir={tmp_path / 'scratch'}"]
    done = cli(
        "run", f"model.path={tiny_model}", "input=rows.jsonl", "gpus=a40", "cluster.mode=local", *staging
    )
    assert done.returncode == 1
    assert "built without CUDA" in done.stderr
    assert "scripts/install --cluster" in done.stderr
    assert not list(tmp_path.glob("scratch/**/*.gguf"))


def test_a_cuda_backend_that_fails_to_load_is_not_taken_for_a_node_without_gpus(node, monkeypatch, tmp_path):
    (tmp_path / "libggml-cuda.so").write_text("not a library")
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    monkeypatch.setattr(probe, "list_devices", list)
    with pytest.raises(WorkerError, match=r"lists 4 GPUs.*can use none.*libggml-cuda\.so"):
        devices()


def test_cuda_is_started_again_only_when_the_cards_have_changed(node, monkeypatch):
    asked, ask = [], probe.list_devices
    monkeypatch.setattr(probe, "list_devices", lambda: asked.append(1) or ask())
    assert devices() == devices()
    assert len(asked) == 1
    before = devices()[2].free_bytes
    node[3].used_mib = 0
    assert devices()[2].free_bytes == before + 5000 * MIB


def test_a_broken_driver_is_not_taken_for_a_node_without_gpus(node, monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    with pytest.raises(WorkerError, match="driver does not answer"):
        devices()


def compile_library(path, source):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", path, "-"], input=source, text=True, check=True)


@pytest.mark.skipif(not build.CPU_INFO.read_text().count("\nflags"), reason="x86 only")
def test_a_build_for_a_newer_cpu_is_named_before_it_runs(tmp_path, monkeypatch):
    answers = (
        f"int ggml_cpu_has_{name}(void) {{ return {int('avx' in name)}; }}" for name in build.INSTRUCTION_SETS
    )
    compile_library(tmp_path / "libggml-cpu.so", "\n".join(answers))
    (tmp_path / "cpuinfo").write_text("processor : 0\nflags : sse2 avx avx2 fma avx_vnni\n")
    check_build(compose_settings(["gpus=cpu"]))
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    monkeypatch.setattr(build, "CPU_INFO", tmp_path / "cpuinfo")
    with pytest.raises(WorkerError, match=r"built for another CPU: \S+ lacks avx512f, avx512vbmi") as stop:
        check_build(compose_settings(["gpus=cpu"]))
    assert (stop.value.status, stop.value.repeats) == ("wrong_build", True)


@pytest.mark.skipif(not build.CPU_INFO.read_text().count("\nflags"), reason="x86 only")
def test_a_library_that_dies_of_sigill_is_named_and_not_retried(tmp_path, monkeypatch):
    compile_library(
        tmp_path / "libllama.so", "__attribute__((constructor)) void start(void) { __builtin_trap(); }"
    )
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    with pytest.raises(WorkerError, match=r"built for another CPU.*SIGILL.*scripts/install") as stop:
        probe.list_devices()
    assert stop.value.repeats


@pytest.mark.parametrize(
    ("name", "total_mib", "card"),
    [
        ("NVIDIA A100-PCIE-40GB", 40960, "a100_40"),
        ("NVIDIA A100 80GB PCIe", 81920, "a100_80"),
        ("Tesla V100-SXM2-32GB", 32768, "v100_32"),
        ("NVIDIA H100 NVL", 95830, "h100_nvl"),
        ("NVIDIA L40S", 46068, "l40s"),
        ("NVIDIA GeForce RTX 3090 Ti", 24564, "rtx3090ti"),
        ("NVIDIA RTX A4000", 16376, "rtx_a4000"),
    ],
)
def test_the_drivers_names_lead_to_the_catalogues(name, total_mib, card):
    assert identify(name, total_mib * MIB)[0] == card


def test_a_users_catalogue_adds_cards(tmp_path, monkeypatch, qwen_7b):
    (tmp_path / "cards.toml").write_text('[x9]\ndriver_name = "X9"\nfree_mib = 20000\n')
    monkeypatch.setenv("GGUF_JOBS_CONF", str(tmp_path))
    plan = make_plan(compose_settings(["gpus=x9x2"]), qwen_7b, DEMAND)
    assert [replica.devices[0].free_bytes for replica in plan.replicas] == [20000 * MIB] * 2
    assert cards()["x9"].estimated == ("memory", "speed")
