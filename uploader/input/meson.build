uploader_sources += files(
  'deduplicator.c',
  'input.c',
  'last_snapshots.c',
  'recordings.c',
  'trim.c',
)
