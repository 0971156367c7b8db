"""Show the devices that plait can use here, and the presets."""

import platform

from plait import __version__
from plait.configs.flags import Parser
from plait.configs.loader import presets, summary
from plait.configs.schema import Config


def main(argv: list[str]) -> None:
    Parser("info", __doc__).parse_args(argv)

    from plait.ops.devices import HOST, open_device
    from plait.training.hardware.devices import gpu_report

    print(f"plait {__version__}, Python {platform.python_version()}, {platform.system()} on {platform.machine()}")
    host = open_device(HOST)
    memory = f"{host.free_memory() / 2**30:.1f} GiB free"
    auto = host.precision + ", and int8 in most training" * host.eight_bits_pay(Config().model.dim, 1, False)
    table("Devices", {HOST: f"{host.describe()}; {memory}; precision auto is {auto}"} | gpu_report())
    table("Presets", {name: summary(name) for name in presets()})


def table(title: str, rows: dict[str, str]) -> None:
    print(f"\n{title}")
    for name, text in rows.items():
        print(f"  {name:14}", *text.splitlines())
