uploader_sources += files(
  'function_addresses.c',
  'merge.c',
  'process_identity.c',
  'profile.c',
  'row_index.c',
  'sample_types.c',
  'time_range.c',
  'trace_links.c',
  'wakers.c',
)
