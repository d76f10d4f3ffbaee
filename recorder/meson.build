# PRIVILEGED: the sources of bobbin-record. Nothing here may parse data that a profiled process controls.
recorder_sources = files(
  'event_loop.c',
  'startup.c',
  'summary.c',
  'config/config.c',
  'consumer/code_record_cache.c',
  'consumer/jit_source.c',
  'consumer/jit_symbolizer.c',
  'consumer/kernel_frames.c',
  'consumer/kernel_module_symbols.c',
  'consumer/kubelet_logs.c',
  'consumer/live_sets.c',
  'consumer/ring_consumer.c',
  'consumer/saved_stacks.c',
  'files/analysis.c',
  'files/cache.c',
  'files/debug_file.c',
  'files/history.c',
  'files/mapped_file.c',
  'files/preload.c',
  'files/registry.c',
  'files/short_lived.c',
  'ipc/examiner_client.c',
  'ipc/job_queue.c',
  'sampler/attach.c',
  'sampler/bpf_object.c',
  'sampler/kernel_text.c',
  'sampler/loop_rewriter.c',
  'sampler/loss_monitor.c',
  'sampler/perf_events.c',
  'sampler/runtime_hints.c',
  'sampler/runtime_loader.c',
  'sampler/sampler.c',
  'sampler/target_uprobes.c',
  'sampler/timer_schedule.c',
  'sampler/unwind_table_pool.c',
  'spool/async_io.c',
  'spool/directory.c',
  'spool/eviction_markers.c',
  'spool/interruption_marker.c',
  'spool/metrics.c',
  'spool/quota.c',
  'spool/rotation.c',
  'spool/segment_builder.c',
  'spool/writer.c',
  'system/child_command.c',
  'system/command_files.c',
  'system/host.c',
  'system/kernel_features.c',
  'system/privileges.c',
  'system/procfs.c',
  'system/workers.c',
)

libcap = dependency('libcap')
libseccomp = dependency('libseccomp')

recorder_deps = [format_dep, libcap, libseccomp, threads, dependency('libbpf'), dependency('liburing')]
recorder_dep = declare_dependency(
  dependencies: recorder_deps,
  link_with: static_library('recorder', recorder_sources, sampler_skeletons, dependencies: recorder_deps))

subdir('examiner')
