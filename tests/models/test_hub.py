import re
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from jobs.config import compose_settings
from jobs.errors import JobError, UsageError
from jobs.models import download, locate
from jobs.models.files import ModelFiles
from jobs.models.header import read_header
from jobs.models.locate import fetch, for_planning, obtain
from jobs.models.reference import Reference, parse_reference
from jobs.settings import conf_folders
from tests.support.hub_server import COMMIT
from tests.support.model_stores import sha256, split, wait_until, write_gguf
from tests.support.tiny_models import write_model

FILE = "hf://owner/repo/m.gguf"


def test_naming_one_shard_fetches_all_and_the_projector(hub, tiny_model, settings_for):
    shards = split(tiny_model, hub.repository / "Q8_0")
    projector = write_gguf(hub.repository / "mmproj.gguf", "clip")
    settings = settings_for(f"hf://owner/repo/Q8_0/{shards[1].name}", mmproj="hf://owner/repo/mmproj.gguf")

    files = obtain(settings)
    expected = [sha256(path) for path in [*shards, projector]]
    assert [sha256(Path(path)) for path in files.paths] == [digest for _, digest in files.hashes] == expected
    hub.requests.clear()
    assert obtain(settings) == files
    assert hub.requests == []

    Path(files.shards[2]).unlink()
    hub.bytes_sent = 0
    assert obtain(settings) == files
    assert hub.bytes_sent == shards[2].stat().st_size


def test_a_quantisation_chooses_among_a_repositorys_files(hub, settings_for):
    for name in ("m-Q4_K.gguf", "m-Q4_K_M.gguf", "mmproj-m-Q4_K.gguf"):
        write_gguf(hub.repository / name)
    with pytest.raises(UsageError, match=r"repo/m-Q4_K\.gguf\n  hf://owner/repo/m-Q4_K_M\.gguf$"):
        obtain(settings_for("hf://owner/repo"))
    assert obtain(settings_for("hf://owner/repo:q4_k")).name == "m-Q4_K"
    hub.requests.clear()
    assert obtain(settings_for("hf://owner/repo:q4_k")).name == "m-Q4_K"
    assert hub.requests == []


@pytest.mark.parametrize("timeout", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_site_may_set_a_timeout_of_years(hub, settings_for, monkeypatch, timeout):
    monkeypatch.setattr(constants, timeout, 1_500_000_000)
    (hub.repository / "config.json").write_text('{"model_type": "other"}')
    (hub.repository / "model.safetensors").write_bytes(b"0")
    # This refusal comes from reading the downloaded config.
    with pytest.raises(UsageError, match="convert_hf_to_gguf"):
        obtain(settings_for(f"hf://owner/repo@{COMMIT}", convert="Q8_0"))


def test_a_killed_download_goes_on_where_it_stopped(hub, cli, tmp_path, settings_for):
    source = write_gguf(hub.repository / "m.gguf", mebibytes=6)
    hub.pause_after = 4 << 20
    with cli("fetch", f"model.path={FILE}", "models_dir=models", wait=False) as process:
        wait_until(lambda: any(path.stat().st_size > 3 << 20 for path in tmp_path.glob("models/*/*/.*.part")))
        process.kill()
    assert not list(tmp_path.glob("models/**/*.gguf"))

    hub.pause_after, hub.bytes_sent = None, 0
    assert sha256(Path(fetch(settings_for(FILE)).shards[0])) == sha256(source)
    assert hub.bytes_sent <= 3 << 20


def test_dropped_connections_are_taken_up_again(hub, settings_for):
    source = write_gguf(hub.repository / "m.gguf", mebibytes=2)
    hub.cut_after = 256 << 10
    assert sha256(Path(fetch(settings_for(FILE)).shards[0])) == sha256(source)
    assert hub.bytes_sent == source.stat().st_size


def test_a_mirror_that_ignores_ranges_still_resumes_rightly(hub, settings_for, monkeypatch):
    source = write_gguf(hub.repository / "m.gguf", mebibytes=2)
    monkeypatch.setattr(download, "RETRY_SECONDS", (0,))
    hub.cut_after, hub.ignore_ranges = 1 << 20, True
    with pytest.raises(JobError, match="continues where it stopped"):
        fetch(settings_for(FILE))
    hub.cut_after = None
    assert sha256(Path(fetch(settings_for(FILE)).shards[0])) == sha256(source)


def test_two_commands_may_download_the_same_file(hub, cli, tmp_path):
    source = write_gguf(hub.repository / "m.gguf", mebibytes=4)
    hub.pause_after = 1 << 20
    both = [cli("fetch", f"model.path={FILE}", "models_dir=models", wait=False) for _ in range(2)]
    wait_until(lambda: hub.bytes_sent >= 2 << 20)
    hub.resume.set()
    target = tmp_path / "models/owner/repo/m.gguf"
    assert [process.communicate()[0] for process in both] == [f"{target}\n"] * 2
    assert sha256(target) == sha256(source)


def test_a_damaged_download_is_not_kept(hub, settings_for, tmp_path):
    write_gguf(hub.repository / "m.gguf")
    hub.hashes["m.gguf"] = "0" * 64
    with pytest.raises(JobError, match="damaged"):
        fetch(settings_for(FILE))
    assert list((tmp_path / "models/owner/repo").iterdir()) == []


def test_a_replaced_download_loses_the_hubs_hash(hub, settings_for):
    write_gguf(hub.repository / "m.gguf")
    write_gguf(Path(fetch(settings_for(FILE)).shards[0]), mebibytes=1)
    assert obtain(settings_for(FILE)).hashes == ()


def test_room_is_checked_before_the_first_byte(hub, settings_for):
    write_gguf(hub.repository / "m.gguf")
    hub.sizes["m.gguf"] = 2**60
    with pytest.raises(UsageError, match=r"free\. Make room"):
        fetch(settings_for(FILE))
    assert hub.bytes_sent == 0


def test_a_large_model_waits_for_the_command_that_the_error_gives(hub, cli, settings_for, monkeypatch):
    write_gguf(hub.repository / "m.gguf", mebibytes=2)
    monkeypatch.setattr(locate, "SMALL_BYTES", 1 << 20)
    settings = settings_for(FILE)
    settings.models_dir += " of 'mine'"
    with pytest.raises(UsageError, match=r"The download is 2\.0 MiB") as raised:
        obtain(settings)
    assert hub.bytes_sent == 0
    arguments = re.search(r"python -m jobs\.fetch (.*)", str(raised.value))[1]
    assert cli("fetch", *shlex.split(arguments)).stdout == f"{obtain(settings).shards[0]}\n"


def test_the_70b_says_where_it_looked_its_size_and_what_to_type_without_the_network(hub, tmp_path):
    with pytest.raises(UsageError) as raised:
        obtain(compose_settings(["+model=llama70b_q8", f"models_dir={tmp_path}"]))
    for part in (
        f"{tmp_path}/bartowski/Llama-3.3",
        "69.8 GiB",
        "python -m jobs.fetch +model=llama70b_q8 models_dir=",
    ):
        assert part in str(raised.value)
    assert hub.requests == []


@pytest.mark.parametrize("find", [obtain, for_planning])
def test_a_compute_node_never_asks_the_hub(hub, settings_for, monkeypatch, find):
    write_gguf(hub.repository / "m.gguf")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(UsageError, match="On a login node"):
        find(settings_for(FILE))
    assert hub.requests == []


def test_a_model_in_the_hubs_own_cache_is_not_downloaded_again(hub, tiny_model, tmp_path, settings_for):
    cached = tmp_path / "hf/hub/models--owner--repo"
    for folder in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text(COMMIT)
    shards = split(tiny_model, tmp_path / "set")
    for shard in shards:
        (cached / "snapshots" / COMMIT / shard.name).symlink_to(
            shutil.copy(shard, cached / "blobs" / sha256(shard))
        )
    files = obtain(settings_for(f"hf://owner/repo/{shards[0].name}"))
    assert [digest for _, digest in files.hashes] == [sha256(shard) for shard in shards]
    assert hub.requests == []


def test_planning_reads_only_the_headers_and_only_once(hub, tmp_path, settings_for):

    shards = split(write_model(tmp_path / "m.gguf", width=512, vocabulary=4000), hub.repository)
    settings = settings_for(f"hf://owner/repo/{shards[0].name}")

    files = for_planning(settings)
    assert read_header(files) == read_header(ModelFiles("m", tuple(map(str, shards))))
    assert hub.bytes_sent < 1 << 20 < 30 << 20 < sum(shard.stat().st_size for shard in shards)
    assert sum(Path(path).stat().st_blocks * 512 for path in files.shards) < 1 << 20
    hub.requests.clear()
    assert for_planning(settings) == files
    assert hub.requests == []
    assert sha256(Path(obtain(settings).shards[0])) == sha256(shards[0])


def test_a_file_put_in_models_dir_by_hand_counts_only_if_its_name_is_that_models(hub, tmp_path, settings_for):
    (tmp_path / "models").mkdir()
    for name, counts in (("Repo-Q8_0.gguf", True), ("model.gguf", False)):
        write_gguf(hub.repository / name)
        by_hand = write_gguf(tmp_path / "models" / name)
        assert (obtain(settings_for(f"hf://owner/repo/{name}")).shards == (str(by_hand),)) == counts


def test_a_wrong_name_is_a_usage_error(hub, settings_for):
    with pytest.raises(UsageError, match=f"404 for {FILE}"):
        obtain(settings_for(FILE))


def test_references_as_people_paste_them():
    expected = Reference("a/b", "main", "Q8/c d.gguf")
    assert parse_reference("https://huggingface.co/a/b/blob/main/Q8/c%20d.gguf") == expected
    assert parse_reference("https://huggingface.co/a/b/resolve/main/Q8/c%20d.gguf?download=true") == expected
    assert parse_reference("hf://a/b@v1/c.gguf") == Reference("a/b", "v1", "c.gguf")
    for text in (
        "hf://a",
        "hf://a/b/../../c.gguf",
        "hf://a/b//etc/c",
        "hf://a/b/%2e%2e/c",
        "http://example.org/c",
    ):
        with pytest.raises(UsageError, match="not a hub reference"):
            parse_reference(text)


@pytest.mark.parametrize(
    "config", sorted((conf_folders()[-1] / "model").glob("*.yaml")), ids=lambda path: path.stem
)
def test_a_shipped_config_names_itself_a_hub_model_and_its_size(config):
    model = compose_settings([f"model={config.stem}"]).model
    assert model.name == config.stem
    assert bool(parse_reference(model.path).file) != bool(model.convert)
    assert model.download_bytes > 50e6
