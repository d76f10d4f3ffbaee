uploader_sources += files(
  'client.c',
)
