"""Checks the sources with clang-format, clang-tidy's checks, ruff and mypy.

Needs `utils/setup --tests`, and a build for the generated headers. A C++ file that has passed is not
tidied again until it changes.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tidy

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ["HEADWATER_BUILD"])
CACHE = Path(os.environ["HEADWATER_CACHE"], "lint")
PYTHON_TOOLS = Path(os.environ["HEADWATER_VENV"], "bin")
KERNEL_FLAGS = ["-xcuda", "--cuda-device-only", "-nocudainc", "-nocudalib", "--cuda-gpu-arch=sm_90a"]
KERNEL_FLAGS += ["--cuda-feature=+ptx83", "-std=c++20", "-Iinclude", "-w", "-fno-caret-diagnostics"]


def run(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT).returncode == 0


def list_files(paths: list[Path]) -> list[str]:
    """The files under `paths` that git does not ignore, relative to the root."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--"]
    listing = subprocess.check_output(command + [str(path.resolve()) for path in paths], cwd=ROOT, text=True)
    return sorted(name for name in set(listing.split("\0")) if (ROOT / name).is_file())


def get_stamp(path: Path) -> Path:
    """The file that exists if `path` has passed as it is now."""
    inputs = (ROOT / part for part in ("environment.yml", ".clang-tidy", ".clangd", path))
    return CACHE / hashlib.sha256(b"".join(part.read_bytes() for part in inputs)).hexdigest()


def tidy_alike(paths: list[Path]) -> bool:
    clean = True
    for path, findings in tidy.check_alike(paths, BUILD):
        for finding in findings:
            print(f"{path.relative_to(ROOT)}:{finding}", flush=True)
        if not findings:
            get_stamp(path).touch()
        clean &= not findings
    return clean


def check_format(names: list[str], fix: bool) -> bool:
    return run("clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *names)


def check_kernels(names: list[str], fix: bool, format_only: bool) -> bool:
    """The runtime's GPU kernels include next to nothing, so clang-tidy itself is quick on them."""
    formatted, sources = check_format(names, fix), [name for name in names if name.endswith(".cu")]
    if format_only or not sources:
        return formatted
    return run("clang-tidy", "--quiet", r"--header-filter=\.cuh$", *sources, "--", *KERNEL_FLAGS) and formatted


def check_cpp(names: list[str], fix: bool, format_only: bool) -> bool:
    formatted = check_format(names, fix)
    if format_only:
        return formatted
    database = BUILD / "compile_commands.json"
    if not database.exists():
        sys.exit("error: there is no build to take compiler flags from; run utils/build")

    entries = json.loads(database.read_text())
    flags = {Path(entry["file"]).resolve(): entry["command"].partition(" -o ")[0] for entry in entries}
    # A folder that this machine does not build, such as CUDA's without its headers, cannot be parsed.
    built = {path.parent for path in flags}
    alike = defaultdict(list)
    for name in names:
        path = ROOT / name
        if (name.startswith("include/") or path.parent in built) and not get_stamp(path).exists():
            alike[path.parent, path.suffix, flags.get(path)].append(path)
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(tidy_alike, alike.values()))) and formatted


def check_python(names: list[str], fix: bool, format_only: bool) -> bool:
    ruff = PYTHON_TOOLS / "ruff"
    if fix:
        run(ruff, "check", "--quiet", "--fix-only", *names)
        run(ruff, "format", "--quiet", *names)
    results = [run(ruff, "check", "--quiet", *names), run(ruff, "format", "--quiet", "--diff", *names)]
    typed = [name for name in names if not name.startswith("test/")]
    if typed and not format_only:
        results.append(run(PYTHON_TOOLS / "mypy", "--no-error-summary", f"--cache-dir={CACHE / 'mypy'}", *typed))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(prog="utils/lint", description=__doc__)
    parser.add_argument("paths", type=Path, nargs="*", help="files or folders; by default, everything")
    parser.add_argument("--fix", action="store_true", help="format in place, and apply ruff's fixes")
    parser.add_argument("--format-only", action="store_true", help="leave out the slow checks: clang-tidy and mypy")
    args = parser.parse_args()

    files, clean, count = list_files(args.paths), True, 0
    for suffixes, check in (((".cpp", ".h"), check_cpp), ((".cu", ".cuh"), check_kernels), ((".py",), check_python)):
        if names := [name for name in files if name.endswith(suffixes)]:
            clean &= check(names, args.fix, args.format_only)
            count += len(names)
    print(f"lint: {count} files, {'clean' if clean else 'with findings'}")
    return int(not clean)


if __name__ == "__main__":
    sys.exit(main())
