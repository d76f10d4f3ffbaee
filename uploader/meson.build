# UNPRIVILEGED: the library behind the program bobbin.
uploader_deps = [
  format_dep,
  binary_dep,
  zlib,
  cc.find_library('iberty', static: true),
  cc.find_library('m', static: false),
  cc.find_library('tre', static: true),
  dependency('json-c', static: true),
  dependency('libprotobuf-c'),
  threads,
  # Only `bobbin top` uses it, and its two shared libraries would slow the start of every command.
  dependency('ncursesw', static: true),
  # Loaded on first use: linking it would add several milliseconds to every command.
  dependency('libcurl').partial_dependency(compile_args: true),
]
uploader_sources = []
uploader_generated = []

# The lowest layer comes first: a directory includes only those before it.
subdir('regex')
subdir('profile')
subdir('input')
subdir('output')
subdir('http')
subdir('codec')
subdir('import')
subdir('symbolizer')
subdir('report')
subdir('terminal')
subdir('export')
subdir('cli')

uploader_dep = declare_dependency(
  dependencies: uploader_deps,
  link_with: static_library('uploader', uploader_sources, uploader_generated,
    # Pairing scalars in vector registers stalls the loops that load profiles.
    c_args: '-fno-tree-slp-vectorize',
    dependencies: uploader_deps))
