"""Tests specific to CRuby. test_contract.py has those common to all runtimes."""

import pytest

from support.recording import count_samples, get_fraction, is_complete
from support.runtimes import ruby
from support.runtimes.adapter import Contract, create_cases, for_each_case, record_command
from support.runtimes.ruby import (
    MAIN_CONFIGS,
    YJIT,
    get_frames,
    get_names,
    get_ruby_command,
    list_mapped_files,
)


@for_each_case(Contract.BACKTRACES, ruby)
def test_method_names_are_qualified_by_owner(run_case):
    assert {name for sample in run_case().complete_samples for name in get_names(sample)} >= {
        *("Billing::Shop.open", "Billing::Base#total", "Billing::Taxed#taxed", "Billing.run"),
        *("block (3 levels) in Billing::Shop#total", "Billing::Shop#+", "Billing::Shop#matches"),
        *("Named#work", "nameless", "singleton", "Größe#計算", "Enumerable#sort_by", "Native.call"),
    }


@for_each_case(Contract.BACKTRACES, ruby)
def test_jit_code_leaves_no_anonymous_frames(run_case):
    samples = run_case().complete_samples
    assert samples and not any(f["object"] == "[anonymous]" for s in samples for f in s["frames"])


@pytest.mark.parametrize("config", MAIN_CONFIGS)
def test_forked_worker_is_symbolized_from_its_first_sample(config):
    """The child has not faulted in the interpreter's file pages, and may run only JIT code."""
    script = """
def work(iterations)
  iterations -= 1 while iterations > 0
end
3000.times { work(1000) }
Process.wait(fork { work(30_000_000); exit! })
puts $?.pid
"""
    command = *get_ruby_command(config), "-e"
    recording = record_command(*command, script, preload=list_mapped_files(*command, ""))
    stack = ["Object#work", "block in <main>", "Kernel#fork", "<main>"]
    samples = [sample for sample in recording.samples if sample["pid"] == int(recording.stdout)]
    assert get_fraction(samples, lambda s: get_names(s) == stack and is_complete(s)) > 0.8


@pytest.mark.parametrize("config", create_cases([f"3.1 {YJIT}"], slow=[f"3.4 {YJIT}"]))
def test_leaf_in_jit_code_does_not_have_the_line_of_an_earlier_call(config):
    script = """def work(iterations)
  Process.pid
  iterations -= 1 while iterations > 0
end
3000.times { work(1000) }
work(100_000_000)
"""
    command = *get_ruby_command(config), "-e"
    recording = record_command(*command, script, preload=list_mapped_files(*command, ""))
    samples = [s for s in recording.samples if get_names(s) == ["Object#work", "<main>"]]
    assert count_samples(samples) > 20
    assert all(get_frames(sample)[0].line != 2 for sample in samples)
