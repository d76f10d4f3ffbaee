# All that is listed here may be linked into the privileged recorder.
common_sources = files(
  'buffer.c',
  'fd_passing.c',
  'interner.c',
  'io.c',
  'log.c',
  'notify.c',
  'options.c',
  'progress.c',
  'storage/cache_directory.c',
  'storage/checksum.c',
  'text.c',
  'units.c',
  'vec.c',
)

common_library = static_library('common', common_sources, include_directories: root, dependencies: xxhash)
common_dep = declare_dependency(include_directories: root, dependencies: xxhash, link_with: common_library)

subdir('binary')
