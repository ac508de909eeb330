"""The `tradesim doctor` command, which reports the device and the versions of the libraries."""

import platform
from importlib import metadata

import tradesim
from tradesim.cli import framework, tables

LIBRARIES = ("numpy", "numba", "numba-cuda", "pandas", "pyarrow", "gymnasium", "torch")


def _show(result: framework.Result) -> None:
    tables.say(f"Device: {result['device']}, because {result['reason']}.")
    tables.say(f"CPU threads: {result['threads']}")
    versions = [f"{name} {version or 'missing'}" for name, version in result["versions"].items()]
    tables.say(f"Versions: {', '.join(versions)}")


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@framework.command(_show)
def command() -> framework.Result:
    """Say whether there is a GPU that training can use and, if not, why."""
    import numba

    from tradesim.engine import devices

    choice = devices.select_device("auto", needs_torch=True)
    versions: dict[str, str | None] = {"tradesim": tradesim.__version__, "python": platform.python_version()}
    versions |= {name: _installed_version(name) for name in LIBRARIES}
    return choice._asdict() | {"threads": numba.config.NUMBA_NUM_THREADS, "versions": versions}
