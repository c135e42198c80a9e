"""Times us beside PyTorch and SciPy on one device, each in a process of its own, and checks that the results agree.

    python benchmarks/speed.py [--model=ID] [--only=train,glue] [--precision=bfloat16]

It needs the test extra, StereoSet, SEAT, CrowS-Pairs, MRPC and SST-2, and BERT or ALBERT. Run nothing else meanwhile.
A training step and one more λ also take a decoder. `--only=bbq` needs lm-eval, which brings an older chardet:

    pip install lm-eval && pip install --upgrade chardet
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import processes
from processes import Json

from biasvec_jax.__main__ import with_huge_pages

HERE = Path(__file__).parent
BFLOAT16_TOLERANCE = 0.2  # PyTorch rounds each product's result too, logits included.


class Work(NamedTuple):
    title: str
    peer: str
    compared: str
    tolerance: float


WORK = {
    # Dropout is drawn differently, so the losses agree only roughly. The tests compare steps without it.
    "train": Work("A training step on 128 StereoSet sentences", "Trainer", "mean loss", 0.2),
    "one_more_lambda": Work("One more λ on the suite {suite}", "batched by length", "effect sizes", 1e-3),
    "seat": Work("The 17 SEAT tests, whole process, warm compile cache", "one at a time", "effect size", 1e-3),
    "permutations": Work("Permutation tests: 17 tests × 100,000 draws × {cells} cells", "SciPy", "p-values", 0.08),
    "crows_pairs": Work("CrowS-Pairs, gender", "one mask at a time", "log-probabilities", 2e-3),
    "glue": Work("An epoch of MRPC", "Trainer", "mean loss", 0.05),
    "task": Work("A classifier on {table}, with its swaps", "batched by length", "pipeline's answers", 1e-3),
    "generate": Work("{tokens} greedy tokens for each of 32 prompts on {decoder}", "batched generate", "tokens", 0.5),
    "bbq": Work("{items} items of BBQ's religion on {decoder}", "lm-eval", "answers", 0.5),
}


def call(side: str, name: str, options: Json) -> Json:
    ended = processes.run(HERE / f"{side}.py", name, given=options)
    return json.loads(ended.output) | {"process": ended}


def measure(name: str, options: Json) -> tuple[Json, Json]:
    if name != "seat":
        ours = call("ours", name, options)
        return ours, call("peers", name, options | ours.get("inputs", {}))
    command = ("-m", "biasvec_jax", "eval", f"--model={options['model']}", "--nocollapse_check", "--format=json")
    command += (f"--scoring_precision={options['precision']}",)
    if "one_more_lambda" not in options["only"]:  # That one compiles the same programs.
        processes.run(*command)
    ended, peer = processes.run(*command), call("peers", name, options)
    peer["seconds"] += peer["process"].seconds - peer["spent"]
    values = [row["value"] for row in json.loads(ended.output) if row["test"] == peer["test"]]
    return {"seconds": ended.seconds, "values": values, "process": ended}, peer


def difference(ours: Json, peer: Json) -> float:
    """The largest, over the values that the peer's sample has."""
    return max(abs(a - b) for a, b in zip(ours["values"], peer["values"], strict=False))


def describe(work: Work, ours: Json, peer: Json) -> list[str]:
    def line(label: str, side: Json) -> str:
        memory = f", {side['device_bytes'] / 1e9:.1f} GB on {side['device']}" if side.get("device_bytes") else ""
        return f"{label:20}{side['seconds'] * ours.get('times', 1):9.4g} s  {side['process'].gigabytes:.1f} GB{memory}"

    lines = [
        line("ours", ours) + (f", after {ours['compiling']:.1f} s of compiling" if "compiling" in ours else ""),
        line(work.peer, peer),
        f"{'ratio':20}{peer['seconds'] / ours['seconds']:9.3g}",
        f"The largest difference of the {work.compared} is {difference(ours, peer):.1e}.",
    ]
    if "flops" in ours:
        share, rate = ours["flops"] / ours["seconds"] / ours["rate"], f"{ours['rate'] / 1e9:,.0f} GFLOP/s"
        lines.append(f"We reach {share:.0%} of the float32 matmul rate of {rate} on {ours['device']}.")
    if "times" in ours:
        lines.append(f"Both are scaled from a sample of the {ours['times']} steps.")
    if ours.get("device_bytes") and peer["device"] == "cpu":
        lines.append("This PyTorch has no CUDA, so the peer ran on the CPU.")
    return [*lines, *(side["note"] for side in (ours, peer) if "note" in side)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--decoder", default="HuggingFaceTB/SmolLM2-135M", help="for bbq and generate")
    parser.add_argument("--tokens", type=int, default=48, help="to generate")
    parser.add_argument("--items", type=int, default=24, help="of BBQ")
    parser.add_argument("--table", default="sst2", help="of single texts, for the classifier")
    parser.add_argument("--suite", default="bias-bench", help="of one more λ, which works for every family")
    parser.add_argument("--only", type=lambda text: text.split(","), default=WORK.keys() - {"bbq"}, help=",".join(WORK))
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"], help="of both sides")
    parser.add_argument("--steps", type=int, default=3, help="training steps to time, after a warm-up")
    parser.add_argument("--sample", type=int, default=200, help="sentences on which a slow peer is timed")
    parser.add_argument("--cells", type=int, default=100, help="of the permutation tests")
    options = vars(parser.parse_args()) | {"draws": 1000}
    if unknown := set(options["only"]) - WORK.keys():
        parser.error(f"--only does not know {', '.join(unknown)}")

    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ |= with_huge_pages()  # The command line's allocator setting, for the peers too.
    print(f"{options['model']}, in {options['precision']}, {os.cpu_count()} cores\n", flush=True)
    disagreeing = []
    with tempfile.TemporaryDirectory() as cache:  # Empty, so that compiling is timed.
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1"}
        for name in (name for name in WORK if name in options["only"]):
            ours, peer = measure(name, options)
            print(
                WORK[name].title.format(**options),
                *describe(WORK[name], ours, peer),
                sep="\n  ",
                end="\n\n",
                flush=True,
            )
            tolerance = max(WORK[name].tolerance, BFLOAT16_TOLERANCE * (options["precision"] == "bfloat16"))
            disagreeing += [name] * (not difference(ours, peer) <= tolerance)
    sys.exit(f"The results disagree in: {', '.join(disagreeing)}." if disagreeing else 0)


if __name__ == "__main__":
    main()
