"""The interface between tests/e2e/runtimes/test_contract.py and the adapter of each runtime.

An adapter is a module of this package. For each Contract that applies to its runtime, it registers
a function that records a workload and returns the expected values and thresholds:

    @implements(Contract.BACKTRACES, Contract.NATIVE_FRAMES, cases=VERSIONS)
    @functools.cache
    def record_scenarios(version):
        return Scenarios(...)

Every adapter implements Contract.BACKTRACES. A function whose result several tests use is cached,
so that it records once in a session.
"""

import collections
import enum
import functools
import itertools
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest

from support import segments
from support.base import bobbin, require_root
from support.recording import (
    count_samples,
    get_fraction,
    get_function_names,
    is_complete,
    read_samples,
    record,
    run_in_background,
)

# A command prefix that creates PID and mount namespaces.
CONTAINER = ("unshare", "--pid", "--fork", "--mount", "--mount-proc")


# ---- Registration


class Contract(enum.Enum):
    """A test of test_contract.py, with the type that an adapter's function returns for it."""

    BACKTRACES = enum.auto()  # Scenarios
    NATIVE_FRAMES = enum.auto()  # NativeCalls
    CONTAINER = enum.auto()  # Scenarios
    DELETED_FILES = enum.auto()  # Scenarios or SampleFraction
    CALLS = enum.auto()  # Calls
    CHURN = enum.auto()  # Churn
    DEEP_STACK = enum.auto()  # DeepStack
    APPLICATION = enum.auto()  # Application
    ATTACH = enum.auto()  # RunningProcess
    OFF_CPU = enum.auto()  # a list of BlockedThread
    UNSUPPORTED_VERSION = enum.auto()  # UnsupportedVersion
    CODE_RECORDS = enum.auto()  # CodeRecords
    BUNDLE_PRIVACY = enum.auto()  # BundleContents


def create_cases(default, slow=()):
    """Returns pytest parameters, with the `slow` marker on those of `slow`. A case is one argument
    or a tuple of arguments."""

    def create_case(case, marks):
        values = case if isinstance(case, tuple) else (case,)
        return pytest.param(*values, id="-".join(map(str, values)), marks=marks)

    return [create_case(case, []) for case in default] + [
        create_case(case, [pytest.mark.slow]) for case in slow
    ]


def combine_cases(*case_lists):
    """Returns the Cartesian product. A combination is slow if any of its components is."""
    return [
        pytest.param(
            *(value for case in cases for value in case.values),
            id="-".join(case.id for case in cases),
            marks=[mark for case in cases for mark in case.marks],
        )
        for cases in itertools.product(*case_lists)
    ]


# The case lists of a function without parameters.
ONE_CASE = create_cases([()])
ONE_SLOW_CASE = create_cases([], slow=[()])

_registered_cases = collections.defaultdict(list)


def implements(*contracts, cases=ONE_CASE):
    """Registers the decorated function for `contracts`, once for each of `cases`."""

    def register(function):
        runtime = function.__module__.rpartition(".")[2]
        for contract, case in itertools.product(contracts, cases):
            words = [runtime, function.__name__.partition("_")[2], case.id]
            provider = functools.partial(function, *case.values)
            parameter = pytest.param(provider, id="-".join(filter(None, words)), marks=case.marks)
            _registered_cases[contract].append((function.__module__, parameter))
        return function

    return register


def get_cases(contract, module=None):
    """Returns the parameters registered for `contract`, by all adapters or by the given one."""
    return [case for name, case in _registered_cases[contract] if module in (None, name)]


def for_each_case(contract, adapter=None):
    """Parametrizes a test by `run_case`, which calls an adapter's function with one case."""
    cases = get_cases(contract, adapter and adapter.__name__)
    assert cases, f"no case of {contract} is registered for adapter={adapter}"
    return pytest.mark.parametrize("run_case", cases)


# ---- Recording


class Frame(NamedTuple):
    function: str | None
    file: str | None
    line: int | None


UNSYMBOLIZED = Frame(None, None, None)
GAP = "[unwinding gap]"


def create_frame_accessors(*frame_types):
    """Returns the getters of a sample's frames of `frame_types`, leaf first, and of their names."""

    def get_frames(sample):
        frames = (frame for frame in sample["frames"] if frame["type"] in frame_types)
        return [Frame(frame["function"], frame["file"], frame["line"]) for frame in frames]

    def get_names(sample):
        return [frame["function"] for frame in sample["frames"] if frame["type"] in frame_types]

    return get_frames, get_names


def select_samples(samples, function):
    """Returns the samples that have `function` anywhere in their user stack."""
    return [sample for sample in samples if function in get_function_names(sample)]


@functools.cache
def _get_session_directory():
    return tempfile.TemporaryDirectory(prefix="bobbin-runtimes-")


def create_directory():
    """Returns an empty directory that, unlike `tmp_path`, several tests can share."""
    return Path(tempfile.mkdtemp(dir=_get_session_directory().name)).resolve()


@dataclass
class Recording:
    spool: Path
    stdout: str
    stderr: str

    @functools.cached_property
    def samples(self):
        """Equal frames share one object, because recordings are cached for the whole session."""
        samples, interned = read_samples(self.spool), {}
        for sample in samples:
            sample["frames"] = [interned.setdefault(tuple(f.items()), f) for f in sample["frames"]]
        return samples

    @property
    def off_cpu_samples(self):
        return read_samples(self.spool, "--kind", "off-cpu")


def separate_inexact_suffix(recording, suffix):
    """Replaces `suffix` in each frame's function with the frame's member `is_inexact`."""
    for sample in recording.samples:
        for frame in sample["frames"]:
            if (frame["function"] or "").endswith(suffix):
                frame.update(function=frame["function"].removesuffix(suffix), is_inexact=True)
    return recording


def format_preload_options(paths):
    """A preloaded file has its unwind table from the first sample on, so it truncates no stack."""
    return [f"--preload={path}" for path in paths]


def record_command(*command, preload=(), options=(), **kwargs):
    """Records `command` into a new spool. `kwargs` are those of record()."""
    spool = create_directory() / "spool"
    result = record(spool, *command, options=[*format_preload_options(preload), *options], **kwargs)
    return Recording(spool, result.stdout, result.stderr)


def record_guest_command(guest, *command, frequency, preload=(), env=None):
    spool = guest.shared / "spool"
    options = ["--spool", spool, "--frequency", frequency, *format_preload_options(preload)]
    result = guest.run(guest.programs / "bobbin", "record", *options, "--", *command, env=env)
    recording = Recording(spool, result.stdout, result.stderr)
    assert recording.samples  # Reads the spool, which is deleted with the guest.
    return recording


def record_running_process(*command, preload=(), options=(), duration="1s", line_count=1, cwd=None):
    """Starts `command`, and attaches the recorder once it has printed `line_count` lines."""
    require_root()
    spool = create_directory() / "spool"
    with run_in_background(*command, cwd=cwd) as process:
        stdout = "".join(process.stdout.readline() for _ in range(line_count))
        options = ["--pid", process.pid, "--duration", duration, *options]
        result = bobbin("record", "--spool", spool, *options, *format_preload_options(preload))
    return Recording(spool, stdout, result.stderr)


def record_deleted_script(interpreter, source, *, flags="", preload=(), env=None):
    """Runs `source` with a renamed copy of `interpreter`, and deletes both files as soon as it
    exits. Returns the samples of that process, and the script's former path."""
    directory = create_directory()
    program = write_executable(directory / "service", interpreter.read_bytes())
    script = directory / "script"
    script.write_text(source)
    command = "sh", "-c", f"{program} {flags} {script}; rm {program} {script}"
    recording = record_command(*command, preload=[program, *preload], env=env)
    return [s for s in recording.samples if s["process"] == program.name], str(script)


def write_executable(path, content):
    path.write_bytes(content)
    path.chmod(0o755)
    return path


def write_code_record_spool(spool, frame_type, records_and_positions):
    """Writes a spool with one single-frame sample for each (code record, position in the code)."""
    file = segments.File("[runtime]", "not_elf")
    samples = [
        segments.Sample(segments.START_NS, (segments.Frame(file, position, frame_type, code),))
        for code, position in records_and_positions
    ]
    return segments.write_spool(spool, [segments.Segment(1, samples)])


# ---- What adapters return


@dataclass
class SampleFraction:
    """A lower bound, exclusive (`above`) or inclusive, on the fraction that meets `predicate`."""

    samples: list
    predicate: Callable
    above: float | None = None
    at_least: float | None = None

    def check(self):
        fraction = get_fraction(self.samples, self.predicate)
        is_met = fraction >= self.at_least if self.above is None else fraction > self.above
        assert is_met, (
            f"fraction={fraction:.4f} of {count_samples(self.samples)} samples, expected "
            f"above={self.above} at_least={self.at_least}; (truncated, stack) of others: "
            f"{summarize_stacks(s for s in self.samples if not self.predicate(s))}"
        )


def summarize_stacks(samples):
    """For failure messages: the innermost frames of the most frequent stacks, with counts."""
    counts = collections.Counter()
    for sample in samples:
        counts[sample["truncated"], tuple(get_function_names(sample)[:8])] += sample["count"]
    return counts.most_common(5)


class FrameOrder:
    """`samples` have the functions of one of `orders`, leaf first, with any others between them."""

    def __init__(self, samples, *orders):
        self.samples, self.expected = samples, set(map(tuple, orders))

    def get_actual(self):
        functions = set().union(*self.expected)
        return {tuple(f for f in get_function_names(s) if f in functions) for s in self.samples}


@dataclass(kw_only=True)
class NativeCalls:
    """A workload in which the runtime's code and native code call each other."""

    frame_orders: Sequence[FrameOrder] = ()


@dataclass(kw_only=True)
class Scenarios(NativeCalls):
    """A workload that prints the runtime's own backtrace whenever it enters its spin function."""

    recording: Recording
    samples: list  # those in the spin function
    backtraces: set  # each is a tuple of the spin function's callers, innermost first
    get_callers: Callable  # converts a sample to the form of a backtrace
    is_comparable: Callable = lambda sample: True  # whether a complete sample is compared
    compares_truncated_stacks: bool = False  # with the prefixes of the backtraces
    samples_every_backtrace: bool = True
    backtrace_count: int | None = None
    depth_above: int = 0  # of the deepest backtrace
    min_sample_count: int = 1
    min_complete_fraction: float = 0.98
    min_comparable_fraction: float = 0

    @property
    def complete_samples(self):
        return list(filter(is_complete, self.samples))

    @property
    def comparable_samples(self):
        return list(filter(self.is_comparable, self.complete_samples))

    def get_allowed_callers(self, sample):
        if is_complete(sample):
            return self.backtraces
        depth = len(self.get_callers(sample))
        return {backtrace[:depth] for backtrace in self.backtraces}

    def check(self):
        assert self.backtrace_count in (None, len(self.backtraces))
        assert max(map(len, self.backtraces)) > self.depth_above
        assert count_samples(self.samples) >= self.min_sample_count

        comparable = self.comparable_samples
        compared = self.samples if self.compares_truncated_stacks else comparable
        wrong = [s for s in compared if self.get_callers(s) not in self.get_allowed_callers(s)]
        assert not [self.get_callers(sample)[:20] for sample in wrong]

        SampleFraction(self.samples, is_complete, at_least=self.min_complete_fraction).check()
        comparable_fraction = count_samples(comparable) / count_samples(self.samples)
        assert comparable_fraction >= self.min_comparable_fraction
        if self.samples_every_backtrace:
            assert set(map(self.get_callers, comparable)) == self.backtraces


@dataclass(kw_only=True)
class Calls:
    """A workload of short calls, so that many samples hit a frame being pushed or popped."""

    samples: list
    sample_count_above: float
    get_calls: Callable  # returns the (callee, caller) pairs of a sample
    callers: dict  # the possible callers of each callee
    fractions: Sequence[SampleFraction]
    frame_orders: Sequence[FrameOrder] = ()

    def check(self):
        assert count_samples(self.samples) > self.sample_count_above
        for fraction in self.fractions:
            fraction.check()
        for sample in self.samples:
            for callee, caller in self.get_calls(sample):
                assert caller in self.callers[callee], sample
        for order in self.frame_orders:
            assert order.get_actual() <= order.expected


class GeneratedFrame(NamedTuple):
    generation: object  # derived from something that is never freed, such as the caller
    actual: object
    allowed: Collection


@dataclass(kw_only=True)
class Churn:
    """A workload that frees code and generates other code at the same addresses."""

    frames: list[GeneratedFrame]
    generation_count_above: int = 0
    min_frame_count: int = 1
    fractions: Sequence[SampleFraction] = ()


@dataclass(kw_only=True)
class DeepStack:
    """A workload that spends most of `samples` in a recursion deeper than the recorder's limit."""

    samples: list
    recursive_function: str
    has_innermost_frames: Callable
    is_at_full_depth: Callable = lambda sample: True


def create_deep_stack(recording, get_names, prefix=""):
    """For a workload in which `recurse` calls itself and then `spin`, both named with `prefix`."""
    spin, recurse = f"{prefix}spin", f"{prefix}recurse"

    def has_innermost_frames(sample):
        callers = get_names(sample)[1:]
        return set(callers) == {recurse} and len(callers) > 4000

    return DeepStack(
        samples=[sample for sample in recording.samples if get_names(sample)[:1] == [spin]],
        recursive_function=recurse,
        has_innermost_frames=has_innermost_frames,
    )


@dataclass(kw_only=True)
class Application:
    """A real program, such as the runtime's compiler."""

    samples: list  # those in the runtime
    sample_count_above: float = 0
    is_symbolized: Callable
    expected_functions: Sequence[str] = ()
    fractions: Sequence[SampleFraction] = ()

    def check(self):
        assert count_samples(self.samples) > self.sample_count_above

        def is_complete_and_symbolized(sample):
            return not sample["truncated"] and self.is_symbolized(sample)

        SampleFraction(self.samples, is_complete_and_symbolized, at_least=0.98).check()
        for fraction in self.fractions:
            fraction.check()
        for function in self.expected_functions:
            assert select_samples(self.samples, function), f"no sample has {function}"


@dataclass
class RunningProcess:
    """More than `fraction_above` of the CPU samples meet `is_expected`."""

    recording: Recording
    is_expected: Callable
    fraction_above: float


@dataclass
class BlockedThread:
    """Off-CPU samples, of which at least one meets `is_expected`, or all with `expects_all`."""

    samples: list
    is_expected: Callable
    expects_all: bool = False
    nanoseconds_above: float = 0


@dataclass
class UnsupportedVersion:
    """`get_frames` and `native_frames` are None if the runtime was only preloaded, and not run."""

    recording: Recording
    warning: str
    get_frames: Callable | None = None
    native_frames: SampleFraction | None = None


@dataclass
class CodeRecords:
    frame_type: str
    records: list  # (code record, position in the code, expected result of `get_symbols`)
    get_symbols: Callable  # returns a list with one item for each frame of a sample


@dataclass(kw_only=True)
class BundleContents:
    recording: Recording
    program: Path
    symbol: bytes  # identifies the program's bundle
    secrets: Sequence[bytes]  # in the program, but not needed for symbolization
    size_below: float = float("inf")
