import pytest

from hirsel.config.kubernetes import parse_kubernetes
from hirsel.config.settings import NodeSettings, PoolSettings, load_settings
from hirsel.model.errors import BadRequest
from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.model.units import GIB


def test_with_no_config_every_real_monitor_is_tried_and_nothing_listens():
    settings = load_settings({})

    assert (settings.devices.monitors, settings.devices.offer, settings.pool.listen) == (None, None, None)


def test_a_full_config(config):
    config.write_text(
        """
        [node]
        name = "gpu-1"
        labels = { room = "b12", floor = 2, fast = true }
        cpus = 7.5
        mem = "64GB"
        monitors = ["nvml"]
        cards = [0, "GPU-12ab"]
        keep-back = "2, 3"
        overrun = "Warn"
        probe_deadline = "3s"

        [monitors.nvml]
        Some-Option = 1

        [pool]
        listen = 9000
        requeue_after = 00:10:00
        keep_for = "1w"
        """
    )

    settings = load_settings({})

    node = settings.node
    assert (node.name, node.cpus, node.mem, node.overrun) == ("gpu-1", 7500, 64 * GIB, "warn")
    assert node.labels == {"room": "b12", "floor": "2", "fast": "true"}
    assert settings.pool == PoolSettings(listen="0.0.0.0:9000", requeue_after=600, keep_for=7 * 86400)
    assert settings.devices == DeviceSettings(
        monitors=("nvml",),
        options={"nvml": {"some_option": 1}},
        offer=("0", "GPU-12ab"),
        keep_back=("2", "3"),
        deadline=3,
    )


def test_flags_outrank_the_named_file_which_replaces_the_users_own(config, tmp_path):
    config.write_text('[node]\nmem = "1GB"\n')
    (tmp_path / "other.toml").write_text('[node]\nname = "a"\ncpus = 2\n')

    settings = load_settings({"config": str(tmp_path / "other.toml"), "cpus": "4"})

    assert settings.node == NodeSettings(name="a", cpus=4000)


def test_simulated_cards_are_never_mixed_with_real_ones(config):
    config.write_text('[node]\nmonitors = ["nvml"]\n')

    devices = load_settings({"simulate": "t4:2,a30"}).devices

    assert (devices.monitors, devices.options) == (("simulated",), {"simulated": {"cards": "t4:2,a30"}})


def test_a_named_config_must_exist(config):
    with pytest.raises(BadRequest, match="No such file"):
        load_settings({"config": str(config)})


def test_a_wrong_flag_is_named_as_a_flag():
    with pytest.raises(BadRequest, match=r"^--mem '64' has no unit"):
        load_settings({"mem": "64"})


@pytest.mark.parametrize(
    ("table", "line", "message"),
    [
        ("node", "lables = {}", "[node] has an unknown key 'lables'; did you mean labels?"),
        ("node", 'memory = "1GB"', "did you mean mem?"),
        ("node", "listen = 9000", "[node] has an unknown key 'listen'; it belongs under [pool]"),
        ("pool", "cpus = 4", "it belongs under [node]"),
        ("node", "mem = 64", "[node] mem '64' has no unit"),
        ("node", "cpus = true", "is not a number of CPUs"),
        ("node", 'name = "a/b"', "[node] name 'a/b' must be"),
        ("node", 'labels = ["a"]', "labels must be a table"),
        ("node", "labels = { cuda = 12.10 }", "the value of 'cuda' must be in double quotes"),
        ("node", 'labels = { room = "a,b" }', "'a,b' must be"),
        ("node", "cards = true", "cards must be a list"),
        ("node", 'overrun = "warning"', "did you mean warn?"),
        ("node", 'address = "gpu-1"', "must be one of this node's IP addresses"),
        ("pool", "requeue_after = 300", "requeue_after '300' has no unit"),
        ("pool", 'requeue_after = "1ms"', "is too short; the least is 1s"),
        ("pool", "listen = false", "is not an address"),
        ("monitors", "nvml = true", "must be under a heading such as [monitors.nvml]"),
        ("job", "gpus = 1", "[job] unknown option 'gpus'; did you mean gpu?"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(config, table, line, message):
    config.write_text(f"[{table}]\n{line}\n")

    with pytest.raises(BadRequest) as refusal:
        load_settings({})

    assert str(refusal.value).startswith(f"{config}: ")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[offerings]\nsmall = '10GB'", "under a heading such as [offerings.small]"),
        ("[offerings.small]\ncap = 1", "needs one of gpu"),
        ("[offerings.small]\ngpu = '10GB'\ncaps = 1", "did you mean cap?"),
        ("[offerings.small]\ngpu = 2\ncount = 2", "a count of cards already"),
        ("[offerings.small]\ngpu = 'nvidia-357'", "a vGPU type goes under vgpu"),
        ("[offerings.10gb]\ngpu = 1", "begins with a letter"),
        ("[offerings.gpu]\ngpu = 1", "finds by itself"),
        ("[offerings.a]\ngpu = 1\n[offerings.A]\ngpu = 1", "defined twice"),
        ("[node]\nvgpus = ['12345']", "is not a UUID"),
    ],
)
def test_a_wrong_offering_is_named(tmp_path, text, words):
    (path := tmp_path / "config.toml").write_text(text)

    with pytest.raises(BadRequest) as refusal:
        load_settings({"config": str(path)})

    assert words in str(refusal.value)


def test_the_plugins_flags_outrank_only_what_they_name(config):
    config.write_text(
        """
        [kubernetes]
        offer = { gpu = 2, 1g.10gb = "all" }
        names = { gpu = "lab/gpu", 1g.10gb = "lab/small" }
        plugin_dir = "/one/plugins"
        cdi = true
        """
    )
    configured = load_settings({}).kubernetes
    flags = {"names": {"GPU": "nvidia.com/gpu"}, "plugin_dir": "/two/plugins"}

    settings = parse_kubernetes(flags, configured)

    assert (settings.offer, settings.cdi) == ({"gpu": 2, "1g.10gb": None}, True)
    assert settings.names == {"gpu": "nvidia.com/gpu", "1g.10gb": "lab/small"}
    assert configured.pod_resources_socket == "/one/pod-resources/kubelet.sock"
    assert settings.pod_resources_socket == "/two/pod-resources/kubelet.sock"
    assert parse_kubernetes({"offer": {"gpu": "1"}}, configured).offer == {"gpu": 1}
