"""Tests specific to Perl. test_contract.py has those common to all runtimes."""

import pytest

from support.base import compile_workload, run
from support.recording import get_fraction, get_function_names, is_complete
from support.runtimes import perl
from support.runtimes.adapter import GAP, Contract, for_each_case, record_command, select_samples
from support.runtimes.perl import (
    BUILDS,
    LIBPERL,
    SOURCES,
    VERSIONS,
    find_header_directory,
    get_callers,
    get_embedder,
    get_frames,
    get_names,
    get_perl_command,
    has_caller_locations,
    is_in_call_transition,
    list_mapped_files,
    parse_backtrace,
)


def check_caller_names(samples, backtraces):
    """Compares only the names, and so also covers samples in which a caller has no location."""
    expected = {tuple(name for name, _, _ in backtrace) for backtrace in backtraces}
    assert samples and {tuple(get_names(sample)[1:]) for sample in samples} <= expected


@for_each_case(Contract.BACKTRACES, perl)
def test_callers_without_location_have_correct_names(run_case):
    scenarios = run_case()
    samples = [s for s in scenarios.complete_samples if not is_in_call_transition(s)]
    check_caller_names(samples, scenarios.backtraces)


@for_each_case(Contract.BACKTRACES, perl)
def test_defer_block_is_called_from_leave_scope(run_case):
    for sample in run_case().complete_samples:
        if get_names(sample)[1:3] == ["main::compare", "main::modern"]:
            # Only the frames between the two count, because spin() leaves scopes too.
            stack = get_function_names(sample)
            between = stack[stack.index("main::compare") : stack.index("main::modern")]
            assert "Perl_leave_scope" in between


@for_each_case(Contract.CALLS, perl)
def test_files_are_correct_during_call_entry_and_exit(run_case):
    for name, file, _ in {frame for sample in run_case().samples for frame in get_frames(sample)}:
        assert file in ("middle" if name == "(eval)" else name.removeprefix("main::"), None)


@pytest.mark.parametrize("float_type", ["-DUSE_DOUBLE", "-DUSE_LONG_DOUBLE"])
@pytest.mark.parametrize("version", VERSIONS)
def test_struct_layout_of_build_without_threads(version, float_type, tmp_path):
    headers = find_header_directory(get_perl_command(version))
    source = "perl/unthreaded.c", f"-I{headers}", float_type
    library = compile_workload(tmp_path / "libperl.so", *source, "-shared", "-fPIC")
    program = compile_workload(tmp_path / "perl", *source, "-DPROGRAM", library)
    assert "COPY" in run("readelf", "-r", program).stdout
    samples = record_command(program, preload=[library]).samples
    stack = [("Shop::total", "Shop.pm", 12), ("(main)", "shop.pl", 3)]
    assert get_fraction(samples, lambda s: get_frames(s) == stack) > 0.8


def test_new_interpreter_at_reused_address_has_no_stale_symbols():
    """A fixed hash seed and no malloc caches give each interpreter its predecessor's addresses."""
    script = "sub s{0} {{ $n += $_ for 1 .. 400_000 }} s{0}()"
    arguments = [word for n in range(10, 30) for word in (";", "-e", script.format(n))]
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    env = {"PERL_HASH_SEED": 0, "GLIBC_TUNABLES": tunables}
    samples = record_command(get_embedder(), *arguments[1:], preload=[LIBPERL], env=env).samples
    names = {name for sample in samples for name in get_names(sample)}
    assert len(names & {f"main::s{n}" for n in range(10, 30)}) > 15


@pytest.mark.parametrize("build", BUILDS)
def test_short_lived_evals_have_correct_files(build):
    script = 'eval(("die", "die", "1", "+")[$_ % 4]) for 1 .. 150_000'
    interpreter = get_perl_command(build)
    preload = list_mapped_files(interpreter)
    samples = record_command(*interpreter, "-e", script, preload=preload, frequency=9999).samples
    stacks = {tuple(get_frames(sample)) for sample in samples if is_complete(sample)}
    assert len(stacks) > 100
    for name, file, _ in set().union(*stacks):
        assert not file or file == "-e" or (name == "(eval)" and file.startswith("(eval ")), file


@pytest.mark.parametrize("build", BUILDS)
def test_stacks_equal_backtraces_in_signal_handlers_of_real_program(build):
    interpreter = get_perl_command(build)
    command = *interpreter, SOURCES / "interrupt.pl", SOURCES / "service.pl"
    recording = record_command(*command, preload=list_mapped_files(interpreter))
    backtraces = set(map(parse_backtrace, recording.stdout.splitlines()))
    samples = [
        s for s in recording.samples if get_names(s)[:1] == ["main::spin"] and is_complete(s)
    ]
    check_caller_names(samples, backtraces)
    stacks = {get_callers(sample) for sample in samples if has_caller_locations(sample)}
    assert stacks <= backtraces
    assert len(stacks) > 30


@pytest.mark.parametrize("build", BUILDS)
def test_frames_follow_a_gap_while_die_leaves_a_callback(build):
    """`die` has popped the context of the sort block when it runs the destructor."""
    script = """
        sub Guard::DESTROY { $n += $_ for 1 .. 2_000_000 }
        sub sorts { my $guard = bless [], "Guard"; @rows = sort { die } 1, 2 }
        sub outer { eval { sorts() } }
        outer()"""
    command = get_perl_command(build)
    recording = record_command(*command, "-e", script, preload=list_mapped_files(command))
    samples = select_samples(recording.samples, "Guard::DESTROY")
    assert {sample["truncated"] for sample in samples} == {"runtime_frames"}
    stacks = [get_function_names(sample) for sample in samples]
    assert {tuple(stack[stack.index(GAP) + 1 :]) for stack in stacks} == {
        ("Guard::DESTROY", "(eval)", "main::sorts", "(eval)", "main::outer", "(main)")
    }
