"""Checks tradesim on a GPU within nine minutes, from a checkout and with no network. See docs/reference/gpu.md."""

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
DEFAULT_SECONDS, RATES_SECONDS = 540, 150  # in all, and kept for the rates
KEPT_CHARACTERS = 4000  # from the end of a failed check's output
LEAST_SHARE = 0.7  # of the best band rule's figure
LEARNERS = {"ppo": 300_000, "dqn": 150_000, "grpo": 300_000, "direct": 400_000}  # steps
READ_PTH_FILES = "import os, site; site.addsitedir(os.path.dirname(__file__))"
# For each file, its groups of tests, with pytest's `-k` expression for each. A test joins the first group that it fits.
# The groups run side by side, and each compiles few of the large kernels, which take about a minute each.
TESTS = {
    "tests/engine/test_cuda.py": {
        "parity of portfolios with a reward_fn": "portfolio and numpy and NextStep",
        "parity of portfolios with limits": "portfolio and numpy",
        "parity of portfolios with brokers' terms": "locks_delistings",
        "parity of other portfolios": "portfolio",
        "parity of single symbols": "across_resets",
        "every action at once": "all_actions",
        "controllers, memory and streams": "test",
    },
    "tests/agents/learners/test_cuda.py": {
        "a portfolio's rollouts": "portfolios_rollout",
        "a portfolio's updates": "portfolio",
        "rollouts, gradients and updates": "test",
    },
}


def groups_of_tests():
    """Yield each group's name, and the arguments with which pytest runs it."""
    for path, groups in TESTS.items():
        left_out = ["on_the_stand_in"]
        for name, expression in groups.items():
            yield name, (path, "-k", f"({expression}) and not ({' or '.join(left_out)})")
            left_out.append(expression)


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


def measure_rates(device):
    """Yield each kind of work with its steps a second. Training's leaves out the first update."""
    sys.path.insert(0, str(ROOT / "benchmarks" / "peers"))
    import run_tradesim

    from tradesim.market.synthetic import planted_signal

    bars = planted_signal(20_000, 0, seed=0).drop(columns="feature_signal")
    large = device == "cuda"
    with tempfile.TemporaryDirectory() as folder:
        bars.to_parquet(path := f"{folder}/bars.parquet")
        for envs in (4096, 65_536, *[1_048_576] * large):
            yield f"step, {envs:,} envs", round(run_tradesim.step(path, envs, device=device)["rate"])
    yield "portfolio step, 65,536 legs", portfolio_rate(device, envs=1024, symbols=64)
    for algo, updates in (("ppo", 12), ("dqn", 4)):
        envs = 65_536 if large else 2048
        log = trained(bars, device, algo=algo, num_envs=envs, steps=updates * 64 * envs, validations=1)[1][:-1]
        rate = (log[-1]["step"] - log[0]["step"]) / (log[-1]["seconds"] - log[0]["seconds"])
        yield f"{algo}, {envs:,} envs", round(rate)


def rates(device):
    """Return all the rates. Each is printed at once too, so that it is kept if time runs out."""
    found = {}
    for name, rate in measure_rates(device):
        print(f"{name}: {rate} steps a second", flush=True)
        found[name] = rate
    return found


def compile_for_rates(device):
    """Compile the slowest of the kernels that the rates need, for which their own time would be too short."""
    portfolio_rate(device, envs=2, symbols=2, steps=1)
    return {}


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
                raise RuntimeError((done.stdout + done.stderr)[-KEPT_CHARACTERS:])
            result = {"passed": True, **read(done.stdout)}
        except subprocess.TimeoutExpired as stopped:
            output = (stopped.stdout or b"").decode(errors="replace")
            result["error"] = f"{output[-KEPT_CHARACTERS:]}\nTimeoutError: it was stopped after {left:.0f} s."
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

    def test(self, name, selection):
        report = self.scratch / f"{name}.xml"

        def counted(output):
            suite = ElementTree.parse(report).find("testsuite")
            if int(suite.get("skipped")):
                raise RuntimeError(f"{suite.get('skipped')} tests were skipped")
            return {"tests": int(suite.get("tests"))}

        pytest = "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"
        stand_in = ("-p", "tests.support.stand_in_gpu.plugin") if self.given.rehearse else ()
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TRADESIM_REQUIRE_GPU": "1"}
        self.run(name, [*pytest, *stand_in, *selection], counted, **variables)


def main(given):
    device = "cpu" if given.rehearse else "cuda"
    with tempfile.TemporaryDirectory() as scratch:
        checks, cores = Checks(Path(scratch), given), os.cpu_count() or 1
        checks.variables["NUMBA_ENABLE_CUDASIM"] = "0"
        with ThreadPoolExecutor(cores) as pool:
            pool.submit(checks.call, "device", "versions", device)
            for name, selection in groups_of_tests():
                pool.submit(checks.test, name, selection)
            for algo in LEARNERS:
                pool.submit(checks.call, f"{algo} learns", "learns", device, algo, OMP_NUM_THREADS="1")
            for each in sorted({device, "cpu"}):
                pool.submit(checks.call, f"compiling for {each}", "compile_for_rates", each)
        if not given.rehearse:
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
