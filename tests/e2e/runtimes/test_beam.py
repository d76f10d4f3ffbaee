"""Tests specific to Erlang and Elixir. test_contract.py has those common to all runtimes."""

import functools
import json
import os
from itertools import pairwise

import pytest

from support.base import (
    run,
)
from support.recording import (
    get_fraction,
    get_function_names,
    has_functions_in_order,
)
from support.runtimes import erlang
from support.runtimes.adapter import Contract, for_each_case, record_command, select_samples
from support.runtimes.erlang import (
    ALL_VERSIONS,
    JIT_FLAGS,
    SOURCES,
    VERSIONS,
    Erlang,
    build_workloads,
    get_callers,
    get_erlang,
    get_frames,
    get_names,
    install_elixir,
    record_compiler,
    record_guest,
    record_jit_mode,
    record_scenarios,
    select_compiler_samples,
    select_nif_samples,
)


@for_each_case(Contract.BACKTRACES, erlang)
def test_mutual_recursion_is_unwound_beyond_vm_backtrace_depth(run_case):
    stacks = map(get_names, select_samples(run_case().complete_samples, "scenarios:pong/1"))
    assert (251, 250) in {
        (s.count("scenarios:ping/1"), s.count("scenarios:pong/1")) for s in stacks
    }


@for_each_case(Contract.BACKTRACES, erlang)
def test_normal_and_dirty_nifs_have_erlang_frames(run_case):
    leaves = {get_names(sample)[0] for sample in select_nif_samples(run_case().recording)}
    assert leaves == {"scenarios:in_nif/0", "scenarios:in_dirty_nif/0"}


def check_vm_function_callers(recording):
    """Needs a VM with a symbol table."""
    for caller, *vm_functions in [
        ("scenarios:compare/3", "eq"),
        ("scenarios:hash/2", "phash2_1"),
        ("scenarios:select/2", "db_prog_match"),
        ("scenarios:collect/2", "garbage_collect", "erts_internal_garbage_collect_1"),
        ("scenarios:collect/2", "garbage_collect", "erts_execute_dirty_system_task"),
    ]:
        # work/2 also triggers garbage collections, while it builds a scenario's long list.
        samples = [
            s
            for s in recording.samples
            if has_functions_in_order(s, *vm_functions)
            and "scenarios:work/2" not in get_function_names(s)
        ]
        order = *vm_functions, caller
        fraction = get_fraction(samples, lambda s, order=order: has_functions_in_order(s, *order))
        assert fraction > 0.5, vm_functions


@pytest.mark.parametrize("version", VERSIONS)
def test_bifs_and_garbage_collection_have_erlang_callers(version):
    check_vm_function_callers(record_scenarios(version).recording)


@pytest.mark.parametrize("flags", JIT_FLAGS)
def test_bifs_and_garbage_collection_have_erlang_callers_in_other_jit_modes(flags):
    check_vm_function_callers(record_jit_mode(flags).recording)


@pytest.mark.slow
def test_bifs_and_garbage_collection_have_erlang_callers_on_oldest_kernel():
    check_vm_function_callers(record_guest("6.1").recording)


@pytest.mark.parametrize("version", ALL_VERSIONS)
def test_calls_in_compiler_stacks_exist_in_call_graph(version):
    """Each caller has a call that reaches its callee, directly or through tail calls."""
    samples = select_compiler_samples(record_compiler(version).samples)
    modules = {name.split(":")[0] for sample in samples for name in get_names(sample)}
    directory = build_workloads(version)
    command = get_erlang(version).get_module_command(directory, "call_graph", *modules)
    graph = json.loads(run(*command, cwd=directory).stdout)

    @functools.cache
    def find_reachable_callees(caller):
        reachable, pending = set(), list(graph[caller]["calls"])
        while pending:
            if (name := pending.pop()) not in reachable:
                reachable.add(name)
                is_bif = name.startswith("erlang:") and not name.startswith("erlang:apply")
                if not is_bif:
                    pending += graph[name]["tail_calls"] if name in graph else ["any"]
        return reachable

    def is_valid_stack(sample):
        """Any call can trigger the loading of a module, and a BIF can trap to another one."""
        return all(
            find_reachable_callees(caller) & {callee, "any"}
            for (callee, file, _), (caller, _, _) in pairwise(get_frames(sample))
            if file and caller in graph and not callee.startswith("error_handler:")
        )

    assert len(graph) > 1000
    assert get_fraction(samples, is_valid_stack) > 0.998


@pytest.mark.slow
def test_elixir_functions_have_elixir_names():
    prefix = install_elixir()
    vm = Erlang(prefix / "lib" / "erlang").vm
    env = {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}", "LC_ALL": "C.UTF-8"}
    recording = record_command("elixir", "shop.exs", preload=[vm], env=env, cwd=SOURCES)

    def create_frame(module, function, arity, file, line):
        qualifier = f"{module[1:]}:" if module.startswith(":") else f"{module}."
        return f"{qualifier}{function}/{arity}", file, int(line)

    expected = tuple(create_frame(*line.split()) for line in recording.stdout.splitlines())
    assert any(name.startswith("Enum.") for name, _, _ in expected)
    samples = [s for s in recording.samples if get_names(s)[:1] == ["Shop.Cart.spin/1"]]
    assert {get_callers(sample, "Shop.Cart.price/1") for sample in samples} == {expected}
