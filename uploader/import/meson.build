uploader_sources += files(
  'load.c',
  'segment.c',
  'time_selection.c',
  'runtimes/beam.c',
  'runtimes/cpython.c',
  'runtimes/hotspot.c',
  'runtimes/otel.c',
  'runtimes/perl.c',
  'runtimes/php.c',
  'runtimes/ruby.c',
  'runtimes/runtimes.c',
  'runtimes/v8.c',
)
