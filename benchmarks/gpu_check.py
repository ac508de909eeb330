"""Checks tradesim on a GPU within eight minutes, from a checkout and with no network. See docs/reference/gpu.md."""

import argparse
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
DEFAULT_SECONDS, RATES_SECONDS = 470, 150  # in all, and kept for the rates
LEAST_SHARE = 0.7  # of the best band rule's figure
LEARNERS = {"ppo": 300_000, "dqn": 150_000, "grpo": 300_000, "direct": 400_000}  # steps
READ_PTH_FILES = "import os, site; site.addsitedir(os.path.dirname(__file__))"
KERNELS = "tests/engine/test_cuda.py"
TESTS = {
    "parity of single symbols": (KERNELS, "-k", "across_resets"),
    "parity of portfolios": (KERNELS, "-k", "portfolio"),
    "controllers, memory and streams": (KERNELS, "-k", "not across_resets and not portfolio"),
    "rollouts, gradients and updates": ("tests/agents/learners/test_cuda.py", "-k", "not on_the_stand_in"),
}


def trained(bars, device, **settings):
    from tradesim_agents.training import plan, trainer

    chosen = plan.new(bars, {"device": device, "forecast.mode": "off", "validations": 4} | settings)
    return trainer.fit(chosen.problem, chosen.settings)


def versions(device):
    import numba.cuda
    import torch

    from tradesim.engine import devices

    assert "numba_cuda" in numba.cuda.__file__, f"numba.cuda is Numba's own, and not numba-cuda: {numba.cuda.__file__}"
    found = {name: metadata.version(name) for name in ("numpy", "numba", "numba-cuda", "pandas", "torch")}
    choice = devices.select_device(device, needs_torch=True)
    return {"python": platform.python_version(), **found, "cores": torch.get_num_threads(), **choice._asdict()}


def learns(device, algo):
    """By what it sets out to earn: `direct` a Sharpe ratio, and the others a return."""
    import tradesim
    from tradesim.market.synthetic import band_rule, planted_signal

    def earned(policy):
        metrics = tradesim.backtest(fresh, policy, start="2000-01-05").metrics
        return metrics["sharpe"] or 0 if algo == "direct" else math.log1p(metrics["total_return"])

    policy = trained(planted_signal(100_000, 0.15, seed=1), device, algo=algo, steps=LEARNERS[algo])[0].policy
    fresh = planted_signal(50_000, 0.15, seed=99)
    share = earned(policy) / max(
        earned(band_rule(fresh["feature_signal"].to_numpy(), edge)) for edge in (0.2, 0.3, 0.4)
    )
    assert share >= LEAST_SHARE, f"it earns {share:.0%} of the band rule's figure, and must earn {LEAST_SHARE:.0%}"
    return {"share_of_the_band_rule": round(share, 3)}


def portfolio_rate(device, envs, symbols, steps=200):
    """Legs a second, with torch's tensors."""
    import pandas as pd

    from tradesim.envs.vector import PortfolioVectorEnv
    from tradesim.market.synthetic import planted_signal

    bars = pd.concat(planted_signal(1000, 0, seed).assign(symbol=f"S{seed}") for seed in range(symbols))
    portfolios = PortfolioVectorEnv(envs, bars, device=device, output="torch", copy=False, fee_bps=1)
    observations, _ = portfolios.reset(seed=0)
    weights = observations.new_empty(2, envs, symbols).uniform_(-1 / symbols, 1 / symbols)
    portfolios.batch.check()  # which waits for a GPU
    began = time.perf_counter()
    for step in range(steps):
        portfolios.step(weights[step % 2])
    portfolios.batch.check()
    return round(steps * envs * symbols / (time.perf_counter() - began))


def rates(device):
    """Steps a second. Training's leaves out the first update."""
    sys.path.insert(0, str(ROOT / "benchmarks" / "peers"))
    import run_tradesim

    from tradesim.market.synthetic import planted_signal

    bars, found, large = planted_signal(20_000, 0, seed=0).drop(columns="feature_signal"), {}, device == "cuda"
    with tempfile.TemporaryDirectory() as folder:
        bars.to_parquet(path := f"{folder}/bars.parquet")
        for envs in (4096, 65_536, *[1_048_576] * large):
            found[f"step, {envs:,} envs"] = round(run_tradesim.step(path, envs, device=device)["rate"])
    found["portfolio step, 65,536 legs"] = portfolio_rate(device, envs=1024, symbols=64)
    for algo, updates in (("ppo", 12), ("dqn", 4)):
        envs = 65_536 if large else 2048
        log = trained(bars, device, algo=algo, num_envs=envs, steps=updates * 64 * envs, validations=1)[1][:-1]
        found[f"{algo}, {envs:,} envs"] = round(
            (log[-1]["step"] - log[0]["step"]) / (log[-1]["seconds"] - log[0]["seconds"])
        )
    return found


def cause(output):
    """The last exception that it names, or else its last line."""
    exceptions = re.findall(r"^(?:E +)?([\w.]*(?:Error|Failed): .*)", output, re.MULTILINE)
    return (exceptions or output.splitlines() or [""])[-1][:300]


class Checks:
    """Each runs in a process of its own, so that no crash or hang ends the others."""

    def __init__(self, scratch, given):
        self.scratch, self.given, self.began, self.results = scratch, given, time.monotonic(), {}
        self.turn = threading.Lock()
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (scratch / "site", ROOT, ROOT / "agents")))
        }
        if given.wheels:
            pip = "-m", "pip", "install", "--no-index", "--no-deps", "--target", scratch / "site"
            self.run("wheels", [*pip, *given.wheels.absolute().glob("*.whl")], lambda output: {})
            # numba-cuda replaces Numba's own `numba.cuda` through a .pth file, which PYTHONPATH alone would ignore.
            (scratch / "site").mkdir(exist_ok=True)
            (scratch / "site" / "sitecustomize.py").write_text(READ_PTH_FILES)

    def run(self, name, arguments, read, spare=RATES_SECONDS, **variables):
        began, result = time.monotonic(), {"passed": False}
        try:
            left = max(self.began + self.given.seconds - spare - began, 0)
            command, variables = [sys.executable, *arguments], self.variables | variables
            done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=left)
            if done.returncode:
                raise RuntimeError((done.stdout + done.stderr)[-4000:])
            result = {"passed": True, **read(done.stdout)}
        except Exception as error:
            result["error"] = str(error)
        with self.turn:
            self.results[name] = result | {"seconds": round(time.monotonic() - began)}
            self.write(finished=False)  # a borrowed machine may be taken back at any time
            told = json.dumps(self.results[name]) if result["passed"] else cause(result["error"])
            print(f"{'ok' if result['passed'] else 'FAILED':6} {name}: {told}", flush=True)

    def write(self, finished):
        passed = finished and all(result["passed"] for result in self.results.values())
        summary = {"passed": passed, "finished": finished, "rehearsal": self.given.rehearse}
        summary |= {"seconds": round(time.monotonic() - self.began), "checks": self.results}
        (partial := self.given.out.with_suffix(".partial")).write_text(json.dumps(summary, indent=2))
        partial.replace(self.given.out)
        return summary

    def call(self, name, *call, **options):
        self.run(name, [__file__, "--call", *call], lambda output: json.loads(output.splitlines()[-1]), **options)

    def test(self, name):
        report = self.scratch / f"{name}.xml"

        def counted(output):
            suite = ElementTree.parse(report).find("testsuite")
            if int(suite.get("skipped")):
                raise RuntimeError(f"{suite.get('skipped')} tests were skipped")
            return {"tests": int(suite.get("tests"))}

        pytest = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"
        stand_in = ("-p", "tests.support.stand_in_gpu.plugin") if self.given.rehearse else ()
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TRADESIM_REQUIRE_GPU": "1"}
        self.run(name, [*pytest, *stand_in, *TESTS[name]], counted, **variables)


def main(given):
    device = "cpu" if given.rehearse else "cuda"
    with tempfile.TemporaryDirectory() as scratch:
        checks, cores = Checks(Path(scratch), given), os.cpu_count() or 1
        checks.variables["NUMBA_ENABLE_CUDASIM"] = "0"
        with ThreadPoolExecutor(min(cores, 9)) as pool:
            pool.submit(checks.call, "device", "versions", device)
            for name in TESTS:
                pool.submit(checks.test, name)
            for algo in LEARNERS:
                pool.submit(checks.call, f"{algo} learns", "learns", device, algo, OMP_NUM_THREADS="1")
        checks.call("rates on the GPU", "rates", device, spare=RATES_SECONDS / 2)
        checks.call("rates on the CPU", "rates", "cpu", spare=0)
    summary = checks.write(finished=True)
    passed, seconds = summary["passed"], summary["seconds"]
    print(f"{'Passed' if passed else 'FAILED'} in {seconds} s{', with no GPU' * given.rehearse}. See {given.out}.")
    return not passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wheels", type=Path, help="as `make gpu-wheels` downloads them")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the file for the results")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and the stand-in GPU")
    parser.add_argument("--seconds", type=int, default=DEFAULT_SECONDS, help="the time limit for all the checks")
    parser.add_argument("--call", nargs="+", help=argparse.SUPPRESS)
    if (arguments := parser.parse_args()).call:
        print(json.dumps(globals()[arguments.call[0]](*arguments.call[1:])))
    else:
        sys.exit(main(arguments))
