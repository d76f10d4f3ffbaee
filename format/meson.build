# The spool format. Both the privileged recorder and the uploader link it.
format_sources = files(
  'block.c',
  'claim.c',
  'decoder.c',
  'encoder.c',
  'eviction.c',
  'metrics.c',
  'pack.c',
  'salvage.c',
  'spool.c',
)

format_library = static_library('format', format_sources, dependencies: [common_dep, zstd])
format_dep = declare_dependency(dependencies: [common_dep, zstd], link_with: format_library)
