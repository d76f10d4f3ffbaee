# Each test links only the library of the program that it tests.
unit_tests = {
  'common/test_common': common_dep,
  'common/test_fd_passing': common_dep,
  'common/test_identify': binary_dep,
  'common/test_progress': common_dep,
  'uploader/test_delivery': uploader_dep,
  'uploader/test_hotspot': uploader_dep,
  'uploader/test_input': uploader_dep,
  'uploader/test_process_identity': uploader_dep,
  'uploader/test_symbols': uploader_dep,
  'uploader/test_time_range': uploader_dep,
}
fuzzers = {
  'code': uploader_dep,
  'context': uploader_dep,
  'dwarf': uploader_dep,
  'dwarf_filter': binary_dep,
  'elf': uploader_dep,
  'foreign': uploader_dep,
  'otlp': uploader_dep,
  'pack': uploader_dep,
  'pprof': uploader_dep,
  'reply': uploader_dep,
  'segment': uploader_dep,
  'source_map': uploader_dep,
}
if get_option('recorder').allowed()
  unit_tests += {
    'examiner/test_decode': examiner_dep,
    'examiner/test_elf_writer': examiner_dep,
    'examiner/test_unwind_step': examiner_dep,
    'examiner/test_usdt': examiner_dep,
    'recorder/test_file_registry': recorder_dep,
    'recorder/test_host': recorder_dep,
    'recorder/test_jit_symbolizer': recorder_dep,
    'recorder/test_job_queue': recorder_dep,
    'recorder/test_segment': recorder_dep,
    'recorder/test_spool_budget': recorder_dep,
    'recorder/test_spool_writer': recorder_dep,
    'recorder/test_timer_schedule': recorder_dep,
    'recorder/test_unwind_table_pool': recorder_dep,
    'recorder/test_workers': recorder_dep,
  }
  fuzzers += {
    'cfi': examiner_dep,
    'dotnet': [examiner_dep, uploader_dep],
    'go': examiner_dep,
    'jit': examiner_dep,
    'script': recorder_dep,
  }
endif

# The functions that each test replaces with fakes, through `ld --wrap`. See unit/unit.h.
wrapped_functions = {
  'recorder/test_file_registry': [
    'analysis_build_bundle', 'analysis_load_unwind_table', 'clock_gettime', 'mapped_file_open',
    'preload_processes', 'procfs_copy_vdso', 'sampler_get_shared', 'sampler_get_slabs_fd',
    'spool_writer_resolve_file', 'unwind_table_pool_can_trim', 'unwind_table_pool_trim',
    'workers_start',
  ],
  'recorder/test_jit_symbolizer': [
    'clock_gettime', 'examiner_client_submit', 'jit_source_open', 'workers_start',
  ],
  'recorder/test_unwind_table_pool': [
    'bpf_map_create', 'bpf_map_update_batch', 'bpf_map_update_elem', 'clock_gettime', 'log_line',
    'sampler_get_shared', 'sampler_get_slabs_fd',
  ],
  'recorder/test_workers': ['pthread_create'],
}

cmocka = dependency('cmocka')
foreach path, library : unit_tests
  name = path.split('/')[-1]
  link_args = []
  foreach function : wrapped_functions.get(path, [])
    link_args += '-Wl,--wrap=' + function
  endforeach
  program = executable(name, 'unit' / path + '.c', dependencies: [library, cmocka], link_args: link_args)
  test(name, program, timeout: 300)
endforeach

executable('bobbin-sanitized', '../uploader/cli/main.c', 'support/leak_check.c',
  dependencies: uploader_dep)

if get_option('fuzz')
  foreach name, library : fuzzers
    executable('fuzz_' + name, 'fuzz/fuzz_@0@.c'.format(name),
      dependencies: library, link_args: '-fsanitize=fuzzer')
  endforeach
endif
