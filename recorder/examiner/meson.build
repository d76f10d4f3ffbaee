# UNPRIVILEGED: the sources of bobbin-examine, the sandboxed parser of profiled programs' files.
examiner_sources = files(
  'bundle_builder.c',
  'jobs.c',
  'sandbox.c',
  'table_builder.c',
  'bundle/function_bounds.c',
  'bundle/kallsyms.c',
  'jit/jit_files.c',
  'jit/jit_formats.c',
  'probes/allocation_sites.c',
  'probes/probe_sites.c',
  'probes/usdt.c',
  'runtimes/common/functions.c',
  'runtimes/common/ranges.c',
  'runtimes/runtimes.c',
  'runtimes/common/symbols.c',
  'runtimes/common/tls.c',
  'runtimes/beam/beam.c',
  'runtimes/beam/stripped.c',
  'runtimes/cpython/cpython.c',
  'runtimes/cpython/greenlet.c',
  'runtimes/cpython/layouts.c',
  'runtimes/dotnet/dotnet.c',
  'runtimes/dotnet/image.c',
  'runtimes/dotnet/metadata.c',
  'runtimes/dotnet/method_names.c',
  'runtimes/dotnet/precompiled.c',
  'runtimes/dotnet/unwind_rules.c',
  'runtimes/go/bundle.c',
  'runtimes/go/goroutines.c',
  'runtimes/go/layout.c',
  'runtimes/go/rules.c',
  'runtimes/go/variables.c',
  'runtimes/hotspot/hotspot.c',
  'runtimes/lua/lua.c',
  'runtimes/luajit/luajit.c',
  'runtimes/otel/otel.c',
  'runtimes/perl/perl.c',
  'runtimes/php/php.c',
  'runtimes/ruby/internals.c',
  'runtimes/ruby/ruby.c',
  'runtimes/unsupported.c',
  'runtimes/v8/v8.c',
  'symbols/runtime_symbols.c',
  'unwind/table.c',
  'unwind/table_encoder.c',
  'unwind/uncovered_code.c',
  'unwind/cfi/cfi.c',
  'unwind/cfi/entries.c',
  'unwind/cfi/expression.c',
  'unwind/cfi/program.c',
)

examiner_deps = [binary_dep, libcap, libelf, libseccomp]
if host_machine.cpu_family() == 'x86_64'
  examiner_deps += cc.find_library('Zydis', static: false)
  examiner_sources += files(
    'probes/x86_64.c',
    'runtimes/beam/x86_64.c',
    'runtimes/go/x86_64.c',
    'runtimes/common/references_x86_64.c',
    'unwind/x86_64/stack_analysis.c',
  )
else
  examiner_sources += files(
    'probes/aarch64.c',
    'runtimes/beam/aarch64.c',
    'runtimes/go/aarch64.c',
    'runtimes/common/references_aarch64.c',
    'unwind/aarch64/stack_analysis.c',
  )
endif

examiner_dep = declare_dependency(
  dependencies: examiner_deps,
  link_with: static_library('examiner', examiner_sources, dependencies: examiner_deps))
